# Changes to the layers of pope_hybrid that the experiment `recipes` tries.
extends: league
sweep:
  model.encoding:
    - 3*pope+window(32), fox
    - 2*pope+window(32), 2*fox
    - pope+window(32), 3*fox
  seed: [0]
