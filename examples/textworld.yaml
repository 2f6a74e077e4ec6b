# TextWorld's simple games, for two cores. docs/environments.md has the commands.
preset: words
env: examples.textworld_games:TextWorld-v0
env_kwargs:
  folder: games/train
run:
  dir: runs/textworld
  total_steps: 40_000
  eval_episodes: 0
policy:
  preamble: null
  # A step has twenty tokens or more, so it takes only the first layers.
  layers: 3
  lora_targets: [all-linear]
  words:
    temperature: 12
    critic_share: 0.5
ppo:
  num_envs: 8
  rollout_steps: 32
  lora_learning_rate: 2.0e-3
  gamma: 0.7
  # Only the last of the rewards is for `put`, which would otherwise be unlearned before its turn.
  entropy_weight: 0.15
  value_loss: huber
  normalise_advantages: false
  reward_scale: 1
