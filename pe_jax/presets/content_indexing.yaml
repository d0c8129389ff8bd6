# Half of Indirect Indexing: a letter alone says which digit to give.
task: {name: content_indexing, held_out: 2000}
model: {layers: 2, width: 64, heads: 4, init_scale: 0.125}
train: {steps: 600, batch_size: 32, length: 19, learning_rate: 2e-3, beta2: 0.99, checkpoint_every: 600}
eval: {every: 200}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
  seed: [0, 1, 2]
