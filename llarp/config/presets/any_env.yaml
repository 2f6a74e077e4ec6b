# for any Gymnasium environment, with the field's usual PPO settings; the default with env=ID
run:
  total_steps: 100_000
  validate_every: 0
  eval_episodes: 20
policy:
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: 1
  prompt: "Task: {instruction}\n"
  memory_steps: 4
  own_state: false
ppo:
  num_envs: 8
  rollout_steps: 32
  epochs: 3
  minibatches: 2
  optimiser: muon
  learning_rate: 1.5e-3
  gamma: 0.99
  gae_lambda: 0.95
  entropy_weight: 0
  verb_entropy_weight: 0
  normalise_returns: true
  reward_scale: 1
# These come on top, if the environment is of that kind.
with_numbers_as_actions:
  ppo:
    # A Gaussian's ratio moves further than a softmax's, for the same step.
    learning_rate: 7.0e-4
    epochs: 4
with_a_camera:
  run:
    total_steps: 250_000
  policy:
    image_size: 64
    background: true
    motion: true
    grid: 8
    cell_width: 8
  ppo:
    num_envs: 16
    epochs: 2
    minibatches: 4
    learning_rate: 1.0e-3
    gamma: 0.98
    gae_lambda: 0.92
    entropy_weight: 0.02
with_texts_as_actions:
  run:
    total_steps: 20_000
  policy:
    layers: 2
    lora_rank: 8
    lora_targets: [all-linear]
    memory_steps: 16
    own_state: true
    words:
      # The first layers alone give logits that lie far apart.
      temperature: 8
      critic_share: 0.5
      copy_bonus: 5
  ppo:
    num_envs: 8
    rollout_steps: 16
    epochs: 1
    minibatches: 4
    lora_learning_rate: 2.0e-3
    gamma: 0.9
    gae_lambda: 0.8
    entropy_weight: 0.05
