# The paper's model with small backbones: steps enter the first layer, and AdamW trains with no prior.
preset: null
run:
  dir: runs/paper_small
  total_steps: 1_000_000
  validate_every: 0
task:
  pool: 3000
  patience: 14
policy:
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: 4
  int8_steps: true
  head: flat
  cache_mb: 512
ppo:
  num_envs: 24
  rollout_steps: 24
  epochs: 2
  minibatches: 8
  learning_rate: 5.0e-4
  anneal: false
  verb_entropy_weight: 0
