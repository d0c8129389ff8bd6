# RoPE against PoPE with 0.16M parameters. Set data.path.
model: {layers: 2, width: 64, heads: 2, init_scale: 0.08}
train: {steps: 800, batch_size: 8, learning_rate: 6e-3, checkpoint_every: 400}
eval: {lengths: [128], tokens: 32k}
sweep:
  model.encoding: [rope, pope]
  seed: [0, 1, 2]
