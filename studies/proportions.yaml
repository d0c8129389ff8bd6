# The arms of `pope.sh proportions`, each named for its encoding, the width of its heads and its base. The PoPE paper has heads
# of 64 and a base of ten times its length, as 1,000 nearly is here. Heads of 16 and a base of 10,000 are `extrapolation` itself.
extends: extrapolation
arms:
  RoPE 64 1000: {model.encoding: rope(base=1000), model.head_dim: 64}
  PoPE 64 1000: {model.encoding: pope(base=1000), model.head_dim: 64}
  RoPE 64 10000: {model.encoding: rope, model.head_dim: 64}
  PoPE 64 10000: {model.encoding: pope, model.head_dim: 64}
  RoPE 16 1000: {model.encoding: rope(base=1000)}
  PoPE 16 1000: {model.encoding: pope(base=1000)}
sweep:
  seed: [0, 1, 2]
