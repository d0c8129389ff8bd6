# The arms of `encoders.sh encoders`. The authors' code adds each branch to the normalised state, but only in the three-stream
# model. Here every model has both choices. The first four arms are the paper's.
extends: three_streams
arms:
  Streams normalised: {model.encoding: "streams(width=16, residual=normalised)"}
  Learned plain: {model.encoding: learned}
  T5 plain: {model.encoding: t5}
  RoPE plain: {model.encoding: rope}
  Streams plain: {model.encoding: streams(width=16)}
  Learned normalised: {model.encoding: learned, model.block: onto_norm}
  T5 normalised: {model.encoding: t5, model.block: onto_norm}
  RoPE normalised: {model.encoding: rope, model.block: onto_norm}
sweep:
  seed: [0, 1, 2]
