# A tiny random model: checks an installation in seconds, with no network.
model: random:tiny
wandb:
  mode: disabled
data:
  env: Pendulum-v1
  trajectories: 2
  context: 20
  horizon: 3
  rest: 5
sac:
  seeds: 1
  steps: 200
  block: 50
  batch: 20
  real_start: 100
  synthetic_start: 100
  forecasts: 4
  context: 10
