# The PoPE paper's 124M language model (arXiv 2509.10534), for OpenWebText. Set data.path.
# Ours, where the paper is silent: cosine decay, beta1, GELU, the initial weights, bfloat16 and the mesh.
data:
  tokenizer: hf:openai-community/gpt2
  vocab_size: 50257
  hold_out_every: 2000
model:
  encoding: pope
  layers: 12
  width: 768
  heads: 12
  dtype: bfloat16
train:
  steps: 100000
  batch_size: 64
  length: 1024
  learning_rate: 6e-4
  warmup_steps: 1000
  checkpoint_every: 1000
eval:
  every: 5000
  tokens: 64k
mesh:  # the batch spreads over as many chips as it can, and any more split the heads
  fsdp: -1
  overflow: tensor
