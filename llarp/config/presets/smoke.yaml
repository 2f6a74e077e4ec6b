# with tiny random backbones: checks an installation in seconds, with no network
run:
  total_steps: 512
  checkpoint_every: 2
  validate_every: 0
  eval_episodes: 2
wandb:
  mode: disabled
task:
  pool: 100
policy:
  language: random:tiny
  layers: null
  vision: random:test_resnet:stage0
  image_size: 32
  adapter_width: 32
  head_width: 32
ppo:
  num_envs: 8
  rollout_steps: 16
  minibatches: 2
  entropy_weight: 0.05
  verb_entropy_weight: 0
