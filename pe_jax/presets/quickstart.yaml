# RoPE against PoPE: trained at 128 tokens, scored up to 1,280. About two minutes on two cores.
model:
  layers: 2
  heads: 2  # of width 64, with which PoPE's loss rises half as much past the training length
train:
  batch_size: 8
eval:
  tokens: 2k
sweep:
  model.encoding: [rope, pope]
