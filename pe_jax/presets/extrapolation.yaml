# Tiny RoPE and PoPE models that learn to retrieve as well as to predict text, at 128 tokens. Set data.path.
extends: lm_tiny
task: {name: retrieval, kinds: [passkey]}
train: {steps: 1500}
eval: {tokens: 2k}
