# The flip-flop task with the model of the PaTH paper (arXiv 2505.16381), at a quarter of its length. Then try `pe-jax eval flip_flop`.
task: flip_flop
model: {layers: 1, width: 64, heads: 2, init_scale: 0.125, attention: xla}
train: {steps: 1000, batch_size: 16, length: 128, learning_rate: 3e-3, checkpoint_every: 1000}
sweep:
  model.encoding: [rope, fox, stick_breaking, path]
