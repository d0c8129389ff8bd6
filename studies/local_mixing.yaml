# The rows that `nope.sh local_mixing` adds to the league: encodings whose sense of order is local, beside attention that has none.
extends: league
sweep:
  model.encoding:
    - 3*delta, nope
    - 3*kda, nope
    - canon
    - lag_profile
    - hope
  seed: [0, 1, 2]
