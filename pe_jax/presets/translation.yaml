# A small translator for Multi30k, English to German. Needs the `translation` extra.
# Set data.path and data.validation_path to the files without their languages, such as multi30k/train.
task: translation
data: {vocab_size: 4096}
model: {encoding: sinusoidal, layers: 3, width: 128, heads: 4, mlp_width: 256, dropout: 0.1, init_scale: 0.06}
train: {steps: 1000, batch_size: 24, length: 64, learning_rate: 3e-3, warmup_steps: 200, beta2: 0.98, decay_to: 0.02}
eval: {tokens: 1k}
