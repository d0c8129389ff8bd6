# The best recipe of the league table: three windowed PoPE layers, and then one global NoPE layer. Set data.path.
extends: extrapolation
seed: 0
model:
  encoding: 3*pope+window(32), nope
