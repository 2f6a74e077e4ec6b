# The paper's DICL-SAC on Pendulum, with SmolLM2-135M, and 6,000 of its 10,000 steps: SAC has learned by then.
run:
  only: [sac]
sac:
  seeds: 10
  steps: 6000
  context: 198
  interval: 16
