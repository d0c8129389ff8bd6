# RoPE against PoPE with 0.9M parameters, on the same tokens as lm_tiny. Set data.path.
extends: lm_tiny
model: {layers: 4, width: 128, heads: 4, init_scale: 0.05}
train: {learning_rate: 3e-3}
