# A reward for MountainCar, with a tiny random model as the policy: llarp design config=examples/mountain_car.yaml
env: examples.mountain_car:MountainCarFlag-v0
description: >-
  A car starts in a valley, at position -0.5, and must reach the flag on the right hill, at position 0.5.
  Its engine is too weak to drive straight up. Its velocity is between -0.07 (left) and 0.07 (right).
  The action is 0 to push left, 1 to coast, and 2 to push right.
names: [position, velocity]
rounds: 4
proposals: 8
seeds: 5
run:
  dir: runs/mountain_car
train:
  policy:
    language: random:1x32x64x2x2
    layers: null
    vision: random:test_resnet:stage0
    image_size: 16
    adapter_width: 64
    head_width: 64
  ppo:
    num_envs: 32
    rollout_steps: 16
    epochs: 2
    learning_rate: 5.0e-3
    gamma: 0.95
    gae_lambda: 0.9
