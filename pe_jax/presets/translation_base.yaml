# Transformer-base (arXiv 1706.03762) for WMT14, English to German, but pre-norm, with GELU and a cosine decay.
# Set data.path and data.validation_path to the files without their languages.
task: translation
data: {vocab_size: 37000}
model: {encoding: sinusoidal, layers: 6, width: 512, heads: 8, norm: layer, bias: true, dropout: 0.1, dtype: bfloat16}
train:
  steps: 100000
  batch_size: 112
  length: 256
  learning_rate: 7e-4
  warmup_steps: 4000
  beta2: 0.98
  checkpoint_every: 2000
eval: {every: 10000, tokens: 128k}
