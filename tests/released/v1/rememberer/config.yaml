device: auto
precision: auto
run:
  dir: rememberer
  seed: 0
  only: null
wandb:
  mode: disabled
  project: null
  entity: null
  timeout: 60.0
what: compare
like: ''
encoder: random:tiny
splits: null
steps: 5
agent:
  model: random:tiny
  endpoint: null
  reply_tokens: 64
  timeout: 60.0
  retries: 3
memory:
  keys: 500
  skills: 20
  gamma: 1.0
  n_steps: null
  examples: 2
training:
  demonstrations: 2
  tasks: 2
  epochs: 2
  temperature: 0.3
test:
  count: 2
  seed: 0
