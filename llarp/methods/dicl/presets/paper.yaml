# The paper's models and steps, for a GPU. Not yet run with these models, which are gated.
device: cuda
model: meta-llama/Meta-Llama-3-8B
data:
  trajectories: 10
  context: 500
  rest: 500
sac:
  model: meta-llama/Llama-3.2-1B
  seeds: 10
  steps: 10_000
  context: 198
  interval: 16
