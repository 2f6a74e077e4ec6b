# Tiny random models: checks an installation in seconds, with no network.
encoder: random:tiny
steps: 5
wandb:
  mode: disabled
agent:
  model: random:tiny
training:
  tasks: 2
  epochs: 2
test:
  count: 2
