# The league table's models, of 0.8M parameters, which predict text and retrieve at 128 tokens. Set data.path.
task:
  name: retrieval
  kinds: [passkey, multikey, variable]
  share: 0.75
  most_problems: 4
  most_questions: 4
  answer_weight: 5
model: {layers: 4, width: 128, heads: 4, mlp_width: 384, qk_norm: true, init_scale: 0.05}
train: {steps: 2000, batch_size: 8, optimizer: muon, learning_rate: 4e-3, schedule: wsd, checkpoint_every: 500}
eval: {lengths: [128], tokens: 2k}
sweep:
  model.encoding:
    - rope
    - fox
    - path
    - path+fox
    - 3*rope+window(32), nope
    - 3*pope+window(32), nope
  seed: [0, 1, 2]
