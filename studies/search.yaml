# The candidates of `nope.sh search`. Following a variable takes two hops, so each has at least two global layers.
extends: league
arms:
  FoX: {model.encoding: fox+canon}
  Alternating: {model.encoding: "pope+window(16)+canon, canon+swan(base=128)"}
  Wider window: {model.encoding: "pope+window(32)+canon, canon+swan(base=128)"}
  No factor: {model.encoding: "pope+window(16)+canon, canon"}
  No Canon: {model.encoding: "pope+window(16), swan(base=128)"}
sweep:
  seed: [0]
