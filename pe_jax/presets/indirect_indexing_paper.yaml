# Indirect Indexing at the PoPE paper's settings (arXiv 2509.10534). It gives a length of 40; the problems need 48.
# The paper trains for 100k steps, and a replication found that most seeds need 200k.
# Ours, where the paper is silent: cosine decay, beta1, GELU and the initial weights.
task: indirect_indexing
model: {layers: 8, width: 512, heads: 8}
train:
  steps: 200000
  batch_size: 64
  length: 48
  learning_rate: 2e-4
  warmup_steps: 4000
  beta2: 0.99
  log_every: 100
  checkpoint_every: 5000
eval: {every: 5000}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
  seed: [0, 1, 2]
