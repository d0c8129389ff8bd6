# RoPE, PoPE and PoPE's ablations on the paper's 124M model. Set data.path.
extends: lm_124m
sweep:
  model.encoding:
    - rope
    - pope
    - pope(magnitude=identity)
    - pope(magnitude=relu)
    - pope(phase=false)
    - pope(phase_init=uniform)
