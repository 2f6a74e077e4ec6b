# SmolVLM's own tower and connector on BabyAI-GoToObj, for two cores; it needs `pip install minigrid`
env: BabyAI-GoToObj-v0
run:
  total_steps: 40_000
  validate_every: 0
  eval_episodes: 200
policy:
  language: HuggingFaceTB/SmolVLM-256M-Instruct
  layers: 2
  vision: own
  image_size: 64
  frame_cache_mb: 1024
  # The chat template would add ten tokens to a frame's one.
  step_prompt: "{frame}"
  head: flat
ppo:
  num_envs: 16
  rollout_steps: 16
  epochs: 2
  minibatches: 4
  learning_rate: 5.0e-4
  vision_learning_rate: 1.0e-4
  gamma: 0.9
  gae_lambda: 0.8
  entropy_weight: 0.01
  verb_entropy_weight: 0
  reward_scale: 1
