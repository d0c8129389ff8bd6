# Made-up images that need direction, by a tiny Vision Transformer with each encoding. Then try `pe-jax eval resolution`.
task: compass
model: {causal: false, layers: 2, width: 32, heads: 4, head_dim: 12, init_scale: 0.15}
train: {steps: 1000, batch_size: 32, length: 36, learning_rate: 5e-3, checkpoint_every: 1000}
sweep:
  model.encoding: [learned, nope, axial_rope, mixed_rope, axial_pope, axial_alibi]
