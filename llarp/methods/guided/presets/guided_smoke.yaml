# the same with tiny random models, and no network
preset: guided_cpu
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
  reader: random:tiny
  vision: random:test_resnet:stage0
  image_size: 32
  adapter_width: 32
  head_width: 32
ppo:
  num_envs: 8
  minibatches: 2
