# A Transformer-XL decoder without SiPE, and with it at the input and in the relative term, for a CPU.
# Set data.path. It needs the `syntax` extra and spaCy's model, unless that is CoNLL-U and data.parser=null.
data: {vocab_size: 2048, parser: en_core_web_sm}
model: {layers: 3, width: 64, heads: 2, init_scale: 0.08}
train: {steps: 1200, batch_size: 16, length: 64, learning_rate: 5e-3, warmup_steps: 100, checkpoint_every: 1200}
eval: {lengths: [64], tokens: 1k}
sweep:
  model.encoding: [xl, sipe(site=input), sipe]
