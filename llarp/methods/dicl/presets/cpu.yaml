# SmolLM2-135M, on two cores.
data:
  policy_steps: 30_000
  paths: 4
# With few real steps and many updates, SAC's critic overfits, and so more transitions can help.
sac:
  env: Hopper-v5
  seeds: 6
  steps: 700
  block: 50
  updates: 16
  width: 64
  tests: 2
  batch: 32
  real_start: 100
  synthetic_start: 100
  alpha: 1.0
  forecasts: 40
  draws: 16
  context: 30
  across: true
  simulated: true
