# Half of Indirect Indexing: a number alone says which letter to give.
task: {name: position_indexing, min_length: 8, max_length: 16, max_shift: 9, held_out: 2000}
model: {layers: 2, width: 64, heads: 4, init_scale: 0.125}
train: {steps: 1500, batch_size: 32, length: 21, learning_rate: 2e-3, beta2: 0.99, checkpoint_every: 1500}
eval: {every: 500}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
  seed: [0, 1, 2]
