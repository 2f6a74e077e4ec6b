# a tiny llarp with random models: checks an installation in seconds, with no network
preset: llarp
run:
  total_steps: 512
  checkpoint_every: 2
  eval_episodes: 2
wandb:
  mode: disabled
task:
  pool: 100
  arrangements: 1
  patience: 20
policy:
  int8_prefill: false
  language: random:tiny
  step_layers: 1
  # A random model has no use for worked examples.
  preamble: null
  prompt: "{instruction}"
  vision: random:test_resnet:stage0
  image_size: 32
  adapter_width: 32
  head_width: 32
  cache_mb: 128
  learned_validity:
    width: 32
    passes: 2
    batch: 128
ppo:
  num_envs: 8
  rollout_steps: 16
  minibatches: 2
