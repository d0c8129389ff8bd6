# Parity-Odd, by a tiny encoder with and without PeNorm: trained on up to 12 bits, and tested on up to 24.
# The short strings matter: without them it takes several times as many steps to learn.
task: {name: parity_odd, min_length: 2, max_length: 12, held_out: 1000}
model: {causal: false, layers: 3, width: 32, heads: 4, init_scale: 0.15}
train: {steps: 1000, batch_size: 24, length: 48, learning_rate: 2e-3, beta2: 0.99, checkpoint_every: 1000}
sweep:
  model.encoding:
    - sinusoidal
    - penorm(length=16)  # the positions that training reaches
    - learned
    - penorm(of=learned, length=16)
