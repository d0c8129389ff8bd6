# An easier Indirect Indexing, for a CPU: shorter strings, smaller shifts and a small model.
task: {name: indirect_indexing, min_length: 8, max_length: 16, max_shift: 5, held_out: 2000}
model: {layers: 3, width: 64, heads: 4, init_scale: 0.125, attention: reference}
train:
  steps: 14000
  batch_size: 64
  length: 23
  learning_rate: 2e-3
  warmup_steps: 400
  beta2: 0.99
  log_every: 100
  checkpoint_every: 1000
eval: {every: 2000}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
