# the paper's second domain, with a trained ResNet-18, for two cores; it needs `pip install ale-py`
env: ALE/Breakout-v5
run:
  total_steps: 100_000
  validate_every: 0
  eval_episodes: 30
policy:
  language: HuggingFaceTB/SmolLM2-135M
  layers: 2
  memory_steps: 16
  vision: timm/resnet18.a1_in1k
  tune_vision: trained
  image_size: 64
  head: flat
ppo:
  num_envs: 8
  rollout_steps: 32
  epochs: 2
  learning_rate: 2.5e-4
  vision_learning_rate: 1.0e-4
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.1
  value_loss: huber
  entropy_weight: 0.01
  verb_entropy_weight: 0
  max_gradient_norm: 0.5
  reward_clip: 1
  reward_scale: 1
