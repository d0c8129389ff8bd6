# The PoPE paper's fine-tuning (arXiv 2509.10534) of a run of lm_124m, lm_253m or lm_774m. Set init_from.
model: {remat: true}
train: {steps: 500, batch_size: 64, length: 4096, learning_rate: 6e-5, warmup_steps: 20, decay_to: 1}
eval: {lengths: [4096], tokens: 64k}
mesh: {fsdp: -1}
