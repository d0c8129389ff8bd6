# Three windowed PoPE layers, and then one global NoPE layer: the league table's hybrid, without QK-norm. Set data.path.
extends: league
seed: 0
model:
  encoding: 3*pope+window(32), nope
  qk_norm: false
