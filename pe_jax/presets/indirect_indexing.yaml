# Indirect Indexing for a CPU: shorter strings and smaller shifts than the paper's, 24 questions about each string, and Muon.
task:
  name: indirect_indexing
  min_length: 8
  max_length: 16
  max_shift: 5
  questions: 24
  spelling: compact
  held_out: 1000
model: {layers: 4, width: 96, heads: 3, mlp_width: 192, init_scale: 0.1, embedding: normed, tie_embeddings: false}
train:
  steps: 12000
  batch_size: 32
  length: 65
  optimizer: muon
  learning_rate: 4e-3
  schedule: constant
  warmup_steps: 200
  beta2: 0.99
  log_every: 100
  checkpoint_every: 500
eval: {every: 500}
sweep:
  model.encoding: [pope(phase_init=uniform), rope]
