# The three-stream encoder and its baselines at the paper's size (arXiv 2605.30022), for FineWeb. Set data.path.
# Ours, where it is silent: the masking, the optimiser's settings, dropout, bfloat16 and the mesh.
task: {name: masked, rate: 0.2, mask_all: true}
data: {tokenizer: hf:google-bert/bert-base-uncased, vocab_size: 30522, hold_out_every: 2000}
model:
  causal: false
  layers: 6
  width: 720
  heads: 6
  mlp: swiglu
  norm_epsilon: 1e-5
  dropout: 0.1
  tie_embeddings: false
  dtype: bfloat16
train: {steps: 70000, batch_size: 256, length: 512, learning_rate: 1e-4, warmup_steps: 10000, checkpoint_every: 2000}
eval: {every: 5000, lengths: [512], tokens: 64k}
mesh: {fsdp: -1}
sweep:
  model.encoding: [streams(residual=normalised), learned, t5, rope]
