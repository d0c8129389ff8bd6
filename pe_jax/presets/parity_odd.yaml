# Parity-Odd, by a tiny encoder with and without PeNorm: trained on up to 12 bits, and tested on up to 24.
task: {name: parity_odd, min_length: 6, max_length: 12, held_out: 1000}
model: {causal: false, layers: 3, width: 32, heads: 2, init_scale: 0.15, attention: reference}
train: {steps: 2000, batch_size: 16, length: 48, learning_rate: 2e-3, beta2: 0.99, checkpoint_every: 1000}
sweep:
  model.encoding:
    - sinusoidal
    - penorm(length=16)  # the positions that training reaches
    - learned(length=28)
    - penorm(of=learned(length=28), length=16)
