# LLaRP with the tied decoder: one frozen language model, and no rules. Sized for 15 minutes on two cores.
run:
  total_steps: 80_000
  validate_every: 0
task:
  pool: 1000
  patience: 14
policy:
  language: HuggingFaceTB/SmolLM2-360M-Instruct
  layers: null
  step_layers: 6
  reader: null
  # The examples are model-written, in training wordings.
  preamble: |+
    In the house: {arguments}.

    Person: The sofa needs a plum.
    Robot: Sure, I will get the plum and take it to the sofa.

    Person: From the sink, fetch a clamp and place it in the left counter.
    Robot: Sure, I will get the clamp from the sink and take it to the left counter.

    Person: Could you fetch my lego and set it on the TV stand?
    Robot: Sure, I will get the lego and take it to the TV stand.

  prompt: "Person: {instruction}\nRobot: Sure, I will get the"
  head: tied
  history: true
  validity: true
  cache_mb: 512
ppo:
  num_envs: 24
  rollout_steps: 24
  entropy_weight: 0.05
  verb_entropy_weight: 0
