# llarp_mlp trained further in Habitat, from pixels. It begins with the policy in runs/llarp_mlp.
preset: llarp_mlp
world: habitat
run:
  dir: runs/llarp_mlp_habitat
  start_from: runs/llarp_mlp
  total_steps: 40_000
task:
  pool: 3000
ppo:
  # A simulator changes its scene every 50 episodes, and draws from two while its rows cross over.
  num_envs: 16
  rollout_steps: 72
  learning_rate: 1.0e-3
  prior_weight: 0
  entropy_weight: 0.02
