# Three windowed RoPE layers to each global NoPE layer, with 350M parameters, on 26B tokens at a length of 8k.
# The settings are ours. Set data.path.
extends: lm_124m
model:
  encoding: 3*rope+window(1k), nope
  layers: 24
  width: 1024
  heads: 16
  remat: true
train: {steps: 50000, length: 8k, learning_rate: 4e-4}
