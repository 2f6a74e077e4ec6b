# at laptop size; steps enter late and have the last skill and the hand, and Muon and a fading prior train it
run:
  total_steps: 600_000
  checkpoint_every: 50
  validate_every: 0
task:
  name_held_out: true
  pool: 8000
  arrangements: 1000
  patience: 20
policy:
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  # Steps pass the 24th and the 25th of its 30 layers. The 24th reads names out of earlier tokens best.
  layers: 25
  step_layers: 2
  int8_prefill: true
  prompt: "Task: {instruction}\n"
  image_size: 64
  adapter_width: 64
  own_state: true
  own_state_gain: 30
  head_width: 256
  cache_mb: 1024
ppo:
  num_envs: 48
  rollout_steps: 24
  epochs: 1
  minibatches: 8
  micro_batch_tokens: 16384
  optimiser: muon
  learning_rate: 3.0e-3
  prior_weight: 3
  prior_share: 0.12
  self_imitation_weight: 1
  gamma: 0.7
  gae_lambda: 0.5
  entropy_weight: 0.05
  verb_entropy_weight: 0
  reward_scale: 0.3
