# The arms of `encoders.sh openings`. The paper's table of positions may be two-dimensional because all that is left for it is
# a document's coarse structure. That needs long sequences which start where a document does.
extends: three_streams
task: {cut: 0, shift: false}
train: {length: 256, batch_size: 8}
eval: {lengths: [256]}
arms:
  From the start: {task.from_start: true}
  From anywhere: {}
sweep:
  model.encoding: ["streams(width=16, residual=normalised)"]
  seed: [0, 1, 2]
