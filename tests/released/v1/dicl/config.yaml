device: auto
precision: auto
run:
  dir: dicl
  seed: 0
  only: null
wandb:
  mode: disabled
  project: null
  entity: null
  timeout: 60.0
model: random:tiny
data:
  env: Pendulum-v1
  file: null
  trajectories: 2
  context: 20
  horizon: 3
  rest: 5
sac:
  env: Pendulum-v1
  seeds: 1
  steps: 200
  block: 50
  batch: 20
  real_start: 100
  synthetic_start: 100
  alpha: 0.05
  forecasts: 4
  context: 10
  point: mode
