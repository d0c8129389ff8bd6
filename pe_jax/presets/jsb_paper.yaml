# JSB Chorales at the PoPE paper's settings (arXiv 2509.10534). Set data.path to Jsb16thSeparated.json.
# Ours, where the paper is silent: cosine decay, beta1, GELU and the initial weights.
task: jsb
model: {layers: 6, width: 256, heads: 8, dropout: 0.2}
train:
  steps: 3000
  batch_size: 4
  length: 2048
  learning_rate: 6e-4
  warmup_steps: 10
  beta2: 0.99
eval: {every: 250, tokens: 128k}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
  seed: [0, 1, 2]
