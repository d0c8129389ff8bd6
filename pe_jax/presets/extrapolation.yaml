# Tiny RoPE and PoPE models that learn to retrieve as well as to predict text, at 128 tokens. Set data.path.
# Retrieval is learned only with short problems among the long, much weight on the answers, and a low rate.
task: {name: retrieval, kinds: [passkey], share: 0.625, most_problems: 4, answer_weight: 30}
model: {layers: 4, width: 64, heads: 4, mlp_width: 128, init_scale: 0.1}
train: {steps: 1500, batch_size: 8, learning_rate: 2e-3, decay_to: 0.3, checkpoint_every: 500}
eval: {lengths: [128], tokens: 2k}
sweep:
  model.encoding: [rope, pope]
  seed: [0, 1, 2]
