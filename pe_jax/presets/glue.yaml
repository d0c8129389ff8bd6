# Fine-tunes a small encoder or decoder on one task of GLUE. Set init_from, task.subset and data.path.
task: glue
train: {steps: 600, batch_size: 32, learning_rate: 5e-4, warmup_steps: 40, decay_to: 0, checkpoint_every: 600}
