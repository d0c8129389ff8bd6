# Fine-tunes a small encoder or decoder on one task of GLUE. Set init_from, task.subset and data.path.
task: glue
train: {steps: 300, batch_size: 32, learning_rate: 2e-3, warmup_steps: 30, decay_to: 0, checkpoint_every: 300}
