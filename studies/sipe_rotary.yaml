# The arms of `sipe.sh sipe_rotary`: the small decoder with RoPE, to which SiPE adds its tags at the input.
extends: sipe_decoder
arms:
  SiPE: &sipe {model.encoding: sipe(of=rope)}
  No tags: {model.encoding: rope}
  Shuffled tags: {<<: *sipe, data.tags: shuffled}
  Own tags: {<<: *sipe, task.own_tags: true}
sweep:
  seed: [0, 1, 2]
