device: auto
precision: auto
run:
  dir: kalm
  seed: 0
  only: null
wandb:
  mode: disabled
  project: null
  entity: null
  timeout: 60.0
encoder: random:tiny
data:
  real: 16
  random_share: 0.1
  new: 6
  new_splits: null
  steps: 4
grounding:
  model: random:tiny
  layers: null
  pretrained: true
  train_embeddings: false
  epochs: 1
  batch: 16
  learning_rate: 0.001
offline:
  seeds: 1
  updates: 3
  bc_rate: 0.001
  bc_batch: 100
  cql_rate: 0.001
  cql_batch: 100
  cql_weight: 10.0
  gamma: 0.99
  target_every: 200
test:
  count: 1
  seed: 0
