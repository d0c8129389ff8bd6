# A RoPE encoder without and with SiPE, on the data of sipe_decoder.
extends: sipe_decoder
task: masked
model: {causal: false}
train: {learning_rate: 3e-3}
sweep:
  model.encoding: [rope, sipe(of=rope)]
