# Twelve short trials.
train:
  run.total_steps: 20_000
