# The models of the experiments `logit_scales` and `emergence`, of 0.2M parameters.
extends: extrapolation
sweep:
  model.encoding:
    - rope
    - pope
    - 3*rope+window(32), nope
    - 3*pope+window(32), nope
    - nope
    - alibi
    - t5
    - fox
    - sinusoidal
    - 3*window(32), nope
