# The five encodings of Kazemnejad et al. (arXiv 2305.19466) on their eight tasks, with tiny models and short
# problems: 120 runs of under a minute each. As in the paper, RoPE turns a quarter of each head.
# With two layers, NoPE does not learn to reverse.
task: {min_length: 3, max_length: 6, held_out: 1000}
model: {layers: 4, width: 64, heads: 4, mlp_width: 128, init_scale: 0.125}
train: {steps: 800, batch_size: 16, length: 40, learning_rate: 4e-3, beta2: 0.99, checkpoint_every: 800}
sweep:
  task.name: [copy, reverse, addition, polynomial, sorting, summation, parity, lego]
  model.encoding: [nope, t5, alibi, rope(fraction=0.25), sinusoidal]
  seed: [0, 1, 2]
