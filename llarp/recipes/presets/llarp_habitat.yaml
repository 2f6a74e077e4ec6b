# llarp trained in Habitat from the start, with validity from deeper features of larger frames, for two cores
preset: llarp
world: habitat
run:
  total_steps: 45_000
task:
  pool: 500
  patience: 18
policy:
  step_layers: 2
  validity: true
  history_counts: false
  gives_way: false
  reply:
    least_weight: 0.1
  tied:
    left_discount: 2
  vision: timm/resnet18.a1_in1k:stage0+2+3
  image_size: 224
  patch_pixels: 16
  # It plays in the world that it has learned to see in.
  trust: false
ppo:
  epochs: 1
  minibatches: 8
  learning_rate: 1.0e-3
  self_imitation_weight: 0
  entropy_weight: 0.05
  verb_entropy_weight: 0
