# The paper's model on a task that it can learn on one core: llarp train config=examples/door.yaml
preset: null
tasks: examples/door_tasks.yaml
run:
  dir: runs/door
  total_steps: 30_000
  validate_every: 0
  eval_episodes: 0
task:
  # A wrong guess must end the episode, or a blind policy could try both.
  require_stop: true
  forgiven: 10
  patience: 6
  pool: 200
  arrangements: 1000
policy:
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: 2
  int8_steps: true
  image_size: 64
  own_state: false
  cache_mb: 512
ppo:
  num_envs: 24
  rollout_steps: 24
  epochs: 2
  minibatches: 8
  learning_rate: 5.0e-4
  anneal: false
  verb_entropy_weight: 0
