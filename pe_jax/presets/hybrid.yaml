# Three windowed RoPE layers, and then one global NoPE layer. A few minutes on two cores.
model:
  encoding: 3*rope+window(32), nope
