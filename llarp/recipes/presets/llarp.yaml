# the default: a frozen 360M model with a visual token, its own reply and history features, for two cores
run:
  total_steps: 24_000
  validate_every: 0
task:
  pool: 300
  arrangements: 1000
  patience: 24
policy:
  language: HuggingFaceTB/SmolLM2-360M-Instruct
  layers: null
  step_layers: 1
  int8_prefill: true
  # The examples are model-written, in training wordings.
  preamble: |+
    A robot works out which object a person means. Objects in the house: {arguments of pick}.

    Person: Move the plate from the sink to the sofa.
    Robot: Bring the object named plate to the sofa.

    Person: I need a clamp and a peach at the TV stand.
    Robot: Bring the object named clamp to the TV stand, the peach to the TV stand.

    Person: Bring the left counter a can from the black table.
    Robot: Bring the object named can to the left counter.

    Person: Swap the block on the sofa with the cup on the brown table.
    Robot: Bring the object named block to the brown table, the cup to the sofa.

  prompt: "Person: {instruction}\nRobot: Bring the object named"
  replies: true
  reply:
    least_weight: 0.3
  image_size: 64
  adapter: mlp
  trust: true
  head: tied
  own_state: true
  history: true
  whereabouts: true
  gives_way: true
  tied:
    left_discount: 0
  cache_mb: 512
ppo:
  num_envs: 24
  rollout_steps: 24
  epochs: 2
  minibatches: 4
  learning_rate: 3.0e-3
  self_imitation_weight: 1
  entropy_weight: 0.02
  # Without it, one seed in three stops trying a rare verb before it has learned when that pays.
  verb_entropy_weight: 0.05
