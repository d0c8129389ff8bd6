# MAESTRO at the PoPE paper's settings (arXiv 2509.10534), but in its own splits. Set data.path to its folder.
# Ours, where the paper is silent: cosine decay, beta1, GELU and the initial weights.
task: midi
model: {layers: 6, width: 384, heads: 8, dropout: 0.1}
train:
  steps: 60000
  batch_size: 16
  length: 2048
  learning_rate: 6e-4
  warmup_steps: 500
  beta2: 0.99
  checkpoint_every: 2000
eval: {every: 2000, tokens: 4096k}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
  seed: [0, 1, 2]
