# The three-stream encoder beside the three entangled baselines, for a CPU. Set data.path.
# A table of positions takes some 2,000 steps to be of any use, so far fewer will not do.
task: {name: masked, rate: 0.3, mask_all: true}
model: {causal: false, layers: 3, width: 64, heads: 4, mlp: swiglu, mlp_width: 128, tie_embeddings: false, init_scale: 0.08}
train: {steps: 4000, batch_size: 16, length: 64, learning_rate: 2e-3, warmup_steps: 200, decay_to: 0.2, checkpoint_every: 2000}
eval: {lengths: [64], tokens: 4k}
sweep:
  model.encoding: ['streams(width=16, residual=normalised)', learned, t5, rope]
