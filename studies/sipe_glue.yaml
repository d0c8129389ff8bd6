# An encoder, fine-tuned with and without tags, for the experiment `sipe_glue`, which names the model and the task.
# The fresh weights are the tags' and the classifier's, so every arm has the same rate for them.
extends: glue
data: {parser: en_core_web_sm, hold_out_every: 20}
train: {steps: 120, learning_rate: 6e-5, fresh_rate: 30, warmup_steps: 12, checkpoint_every: 120}
arms:
  No tags: {}
  SiPE: &sipe {model.encoding: sipe(of=learned(length=512))}
  Shuffled tags: {<<: *sipe, data.tags: shuffled}
sweep:
  seed: [0, 1, 2]
