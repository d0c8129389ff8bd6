# A 1.2B language model trained at 128k tokens, by ring attention. Set data.path to a corpus of long documents.
data:
  tokenizer: hf:openai-community/gpt2
  vocab_size: 50257
  hold_out_every: 200
model:
  encoding: pope
  layers: 24
  width: 2048
  heads: 16
  kv_heads: 4
  mlp: swiglu
  dtype: bfloat16
  remat: true
train:
  steps: 10000
  batch_size: 16
  length: 128k
  learning_rate: 3e-4
  warmup_steps: 500
  checkpoint_every: 100
eval:
  every: 1000
mesh:  # the batch spreads over as many chips as it can, and any more split the sequences
  fsdp: -1
  overflow: context
