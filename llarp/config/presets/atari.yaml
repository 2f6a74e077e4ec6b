# on its second domain, with a trained ResNet-18, for two cores; it needs ale-py and OpenCV
env: ALE/Breakout-v5
env_kwargs:
  atari_preprocessing: true
run:
  total_steps: 100_000
  validate_every: 0
  eval_episodes: 30
policy:
  language: HuggingFaceTB/SmolLM2-135M
  layers: 2
  memory_steps: 4
  # Its stem, since a ball is a pixel wide, and the whole is five times as slow.
  vision: timm/resnet18.a1_in1k:stage0
  tune_vision: trained
  image_size: 64
  background: true
  grid: 8
  cell_width: 8
  head: flat
ppo:
  num_envs: 16
  rollout_steps: 32
  epochs: 2
  learning_rate: 7.0e-4
  vision_learning_rate: 2.0e-5
  gamma: 0.96
  gae_lambda: 0.85
  clip: 0.2
  value_loss: huber
  entropy_weight: 0.02
  verb_entropy_weight: 0
  max_gradient_norm: 0.5
  reward_clip: 1
  # It is the critic's loss that teaches it to see the ball.
  reward_scale: 5
  value_weight: 1
