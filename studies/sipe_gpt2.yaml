# DistilGPT2, fine-tuned with and without tags, for the experiment `sipe_gpt2`.
extends: heal
init_from: hf:distilbert/distilgpt2
data: {parser: en_core_web_sm}
train: {steps: 128, batch_size: 4, length: 128, learning_rate: 1e-4, warmup_steps: 12, checkpoint_every: 128}
eval: {lengths: [128], tokens: 512}
arms:
  No tags: {}
  SiPE: &sipe {model.encoding: sipe(of=learned(length=1024)), train.fresh_rate: 100}
  Shuffled tags: {<<: *sipe, data.tags: shuffled}
  Own tags: {<<: *sipe, task.own_tags: true}
sweep:
  seed: [0, 1, 2]
