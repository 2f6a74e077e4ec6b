# The guided agent's decoder on BabyAI-GoToObj, from pixels. It needs `pip install minigrid`.
preset: guided_cpu
env: BabyAI-GoToObj-v0
run:
  dir: runs/guided_babyai
  total_steps: 70_000
  validation_episodes: 50
  eval_episodes: 500
policy:
  image_size: 56
  grid: 7
ppo:
  gamma: 0.9
  gae_lambda: 0.8
  entropy_weight: 0.01
  verb_entropy_weight: 0
  reward_scale: 1
