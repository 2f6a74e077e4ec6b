# The paper's DICL-SAC on Pendulum, with SmolLM2-135M.
run:
  only: [sac]
sac:
  seeds: 10
  steps: 10_000
  context: 198
  interval: 16
