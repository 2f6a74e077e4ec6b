# for any Gymnasium environment, with the field's usual PPO settings; the default with env=ID
run:
  total_steps: 100_000
  validate_every: 0
  eval_episodes: 20
policy:
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: 1
  prompt: "Task: {instruction}\n"
  memory_steps: 8
  image_size: 64
ppo:
  num_envs: 16
  rollout_steps: 16
  epochs: 4
  minibatches: 4
  optimiser: muon
  learning_rate: 1.5e-3
  gamma: 0.99
  gae_lambda: 0.95
  entropy_weight: 0
  verb_entropy_weight: 0
  normalise_returns: true
  reward_scale: 1
