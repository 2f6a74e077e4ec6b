# TextWorld's simple games, for two cores. docs/environments.md has the commands.
preset: words
env: examples.textworld_games:TextWorld-v0
env_kwargs:
  folder: games/train
run:
  dir: runs/textworld
  total_steps: 12_000
  eval_episodes: 0
policy:
  # A step has twenty tokens or more, so it takes only the first layers.
  layers: 4
  lora_targets: [all-linear]
ppo:
  rollout_steps: 8
  lora_learning_rate: 2.0e-3
  gamma: 0.5
  entropy_weight: 0.01
  reward_scale: 1
