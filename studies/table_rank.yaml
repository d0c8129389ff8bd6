# The arms of `encoders.sh table_rank`. Each changes one thing of `three_streams` that might lower the rank of the table of positions.
extends: three_streams
arms:
  Decayed: {train.weight_decay: 0.3, train.encoding_decay: 0.3}
  Longer: {train.length: 128, train.batch_size: 8}
  More steps: {train.steps: 12000}
sweep:
  model.encoding: [streams(width=16)]
  seed: [0, 1, 2]
