# Windowed PoPE and global NoPE in turn, with Canon's convolutions and SWAN's factor: the league table's best row. Set data.path.
# The factor's base is the training length, so change the two together.
extends: league
seed: 0
model:
  encoding: pope+window(32)+canon, canon+swan(base=128)
