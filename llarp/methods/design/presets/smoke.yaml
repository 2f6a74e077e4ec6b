# Trials of a tiny random policy: checks a chat model in seconds.
env: CartPole-v1
description: Keep a pole upright on a cart, by pushing the cart left or right.
names: [position, velocity, angle, angular_velocity]
rounds: 2
proposals: 2
episodes: 2
seeds: 1
wandb:
  mode: disabled
train:
  preset: smoke
  run.total_steps: 128
