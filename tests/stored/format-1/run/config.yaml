run_dir: run
seed: 0
init_from: null
task:
  name: language
  isolate_documents: true
data:
  path: prepared
  validation_path: null
  hold_out_every: 10
  text_field: text
  tokenizer: sentencepiece
  vocab_size: 288
  parser: null
  tags: parsed
  cache_dir: null
model:
  encoding: sipe(of=pope, site=additive)
  window:
  - null
  causal: true
  layers: 1
  width: 8
  heads: 2
  kv_heads: null
  head_dim: null
  mlp: gelu
  mlp_width: null
  norm: rms
  norm_epsilon: 1.0e-06
  bias: false
  dropout: 0.0
  init_scale: 0.3
  tie_embeddings: true
  dtype: float32
  remat: false
  attention: reference
train:
  steps: 4
  batch_size: 2
  length: 8
  accumulate: 1
  learning_rate: 0.003
  warmup_steps: 8
  decay_to: 0.1
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.01
  clip: 1.0
  only: null
  log_every: 1
  checkpoint_every: 200
  keep_checkpoints: 2
  keep_every: null
  tensorboard: false
  profile: false
eval:
  every: null
  lengths:
  - 8
  tokens: 8
  trials: 10
mesh:
  data: -1
  fsdp: 1
  context: 1
  tensor: 1
