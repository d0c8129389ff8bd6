# The three-stream encoder beside the three entangled baselines, for a CPU. Set data.path.
task: {name: masked, rate: 0.2, mask_all: true}
model: {causal: false, layers: 3, width: 64, heads: 4, mlp: swiglu, mlp_width: 192, tie_embeddings: false, init_scale: 0.08}
train: {steps: 6000, batch_size: 16, length: 64, learning_rate: 3e-3, warmup_steps: 200, checkpoint_every: 1000}
eval: {every: 2000, lengths: [64]}
sweep:
  model.encoding: [streams(width=16), learned, t5, rope]
