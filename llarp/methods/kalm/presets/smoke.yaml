# Tiny random models: checks an installation in seconds, with no network.
encoder: random:tiny
wandb:
  mode: disabled
data:
  real: 16
  new: 6
  steps: 4
grounding:
  model: random:tiny
  layers: null
  epochs: 1
offline:
  seeds: 1
  updates: 3
test:
  count: 1
