# JSB Chorales, for a CPU. Set data.path to Jsb16thSeparated.json.
task: jsb
model: {layers: 2, width: 64, heads: 4, init_scale: 0.08}
train: {steps: 1000, batch_size: 4, length: 256, learning_rate: 6e-3, beta2: 0.99, checkpoint_every: 500}
eval: {tokens: 128k}
sweep:
  model.encoding: [rope, pope(phase_init=uniform)]
  seed: [0, 1, 2]
