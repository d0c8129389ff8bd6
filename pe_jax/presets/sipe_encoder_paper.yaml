# SiPE in an encoder of RoBERTa-base's size (arXiv 2608.06111), but pre-norm. Set data.path.
# Ours, where the paper is not known: the data and the optimiser's settings.
task: masked
data: {vocab_size: 32768, parser: en_core_web_sm, hold_out_every: 100}
model: {causal: false, layers: 12, width: 768, heads: 12, norm: layer, bias: true, dropout: 0.1, dtype: bfloat16}
train: {steps: 50000, batch_size: 256, length: 512, learning_rate: 5e-4, warmup_steps: 3000, checkpoint_every: 2000}
eval: {every: 5000, lengths: [512]}
mesh: {fsdp: -1}
sweep:
  model.encoding: [learned, sipe(of=learned)]
