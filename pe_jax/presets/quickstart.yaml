# RoPE against PoPE: trained at 128 tokens, scored up to 1,280. A few minutes on two cores.
train:
  batch_size: 8
sweep:
  model.encoding: [rope, pope]
