# Fine-tunes a run of the preset `extrapolation` at four times its length. Set init_from.
train: {steps: 50, batch_size: 4, length: 512, learning_rate: 5e-4, warmup_steps: 2, decay_to: 1}
eval: {lengths: [512], tokens: 1k, trials: 2}
