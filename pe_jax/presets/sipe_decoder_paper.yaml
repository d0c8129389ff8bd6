# SiPE's decoder (arXiv 2608.06111), which has 16 layers. Set data.path to about 40M tokens of English.
# Ours, where the paper is not known: all else. The sizes are the usual ones in work on BLLIP.
data: {vocab_size: 32768, parser: en_core_web_sm, hold_out_every: 100}
model: {layers: 16, width: 1024, heads: 8, dropout: 0.1, dtype: bfloat16, remat: true}
train: {steps: 20000, batch_size: 64, length: 256, learning_rate: 2e-4, warmup_steps: 1000, checkpoint_every: 1000}
eval: {every: 2000, lengths: [256]}
mesh: {fsdp: -1}
sweep:
  model.encoding: [xl, sipe(site=input), sipe, sipe(site=additive), sipe(site=key_value)]
