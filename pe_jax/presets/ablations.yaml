# RoPE, PoPE and PoPE's ablations on the tiny language model. Set data.path.
extends: lm_tiny
sweep:
  model.encoding:
    - rope
    - pope
    - pope(magnitude=identity)
    - pope(magnitude=relu)
    - pope(phase=false)
    - pope(phase_init=uniform)
  seed: [0, 1, 2]
