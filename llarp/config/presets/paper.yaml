# its set-up exactly, for each of eight GPUs: LLaMA-7B, VC-1, Habitat and the official training file
device: cuda
world: habitat
episodes: data/datasets/train.pickle
habitat:
  # In each of the two groups, so that every environment has its own.
  workers: 9
run:
  total_steps: 200_000_000
  checkpoint_every: 200
  validate_every: 5_000_000
  validation_episodes: 30
task:
  patience: null
  pool: null
policy:
  language: huggyllama/llama-7b
  layers: null
  vision: vc1-base
  image_size: 256
  adapter_width: 4096
  head: flat
  head_width: 512
  own_state: false
  cache_mb: 4096
ppo:
  num_envs: 18
  env_groups: 2
  rollout_steps: 32
  epochs: 1
  minibatches: 6
  wait_for_share: 0.6
  learning_rate: 3.0e-4
  weight_decay: 0.01
  anneal: false
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  value_clip: 0.2
  value_weight: 0.5
  entropy_weight: 0.01
  verb_entropy_weight: 0
  max_gradient_norm: 0.2
  normalise_advantages: false
  reward_scale: 1
