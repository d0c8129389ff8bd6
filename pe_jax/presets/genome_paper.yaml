# The human genome at the PoPE paper's settings (arXiv 2509.10534). Set data.path to UCSC's hg38.fa.gz.
# Ours, where the paper is silent: the held-out chromosomes, cosine decay, beta1, GELU, bfloat16 and the mesh.
task: {name: genome, validation: [chr21], test: [chr22]}
model: {layers: 16, width: 1024, heads: 16, dropout: 0.1, dtype: bfloat16}
train:
  steps: 100000
  batch_size: 64
  length: 1000
  learning_rate: 2.5e-4
  warmup_steps: 4000
  beta2: 0.999
  checkpoint_every: 1000
eval: {every: 5000, tokens: 8192k}
mesh: {fsdp: -1}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
