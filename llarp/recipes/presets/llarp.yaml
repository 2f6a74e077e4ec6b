# the default: a frozen 360M model with a visual token, its own reply and history features, for two cores
run:
  total_steps: 45_000
  validate_every: 0
task:
  pool: 500
  arrangements: 1000
  patience: 18
policy:
  language: HuggingFaceTB/SmolLM2-360M-Instruct
  layers: null
  step_layers: 2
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
  adapter: mlp
  trust: true
  head: tied
  own_state: true
  history: true
  history_counts: false
  whereabouts: true
  validity: true
  cache_mb: 512
ppo:
  num_envs: 24
  rollout_steps: 24
  minibatches: 8
  entropy_weight: 0.05
  verb_entropy_weight: 0
