# The arms of `nope.sh windows`: NoPE layers beside RoPE layers that have no window, and then windows of each size.
extends: extrapolation
arms:
  Alternating: {model.encoding: "rope, nope"}
  No window: {model.encoding: "3*rope, nope"}
  Window 8: {model.encoding: "3*rope+window(8), nope"}
  Window 16: {model.encoding: "3*rope+window(16), nope"}
  Window 32: {model.encoding: "3*rope+window(32), nope"}
  Window 64: {model.encoding: "3*rope+window(64), nope"}
  RoPE: {model.encoding: rope}
  NoPE: {model.encoding: nope}
sweep:
  seed: [0, 1, 2]
