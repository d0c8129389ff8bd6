# The league table's models, which predict text and retrieve at 128 tokens. Set data.path.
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
