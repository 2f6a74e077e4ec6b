# paper with what makes llarp_mlp learn: Muon, a fading prior, self-imitation, and the last skill and the hand
preset: paper
run:
  total_steps: 10_000_000
  validate_every: 1_000_000
policy:
  own_state: true
ppo:
  optimiser: muon
  learning_rate: 1.0e-3
  weight_decay: 0
  anneal: true
  prior_weight: 3
  prior_share: 0.1
  self_imitation_weight: 1
  gamma: 0.7
  gae_lambda: 0.5
  value_clip: null
  entropy_weight: 0.05
  normalise_advantages: true
  reward_scale: 0.3
