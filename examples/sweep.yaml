# A W&B sweep over two settings and three seeds: wandb sweep examples/sweep.yaml, then the agent's command that it prints.
# Each trial trains into runs/sweep-SWEEP_ID/RUN_ID.
program: llarp
command: [llarp, train, "${args}"]
method: grid
metric: {name: eval/total, goal: maximize}
parameters:
  preset: {value: llarp}
  policy.validity: {values: [true, false]}
  policy.step_layers: {values: [4, 6]}
  run.seed: {values: [0, 1, 2]}
