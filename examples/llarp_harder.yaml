# The paper's harder setting, where a mistake ends the episode: six step layers, validity, and no reply.
preset: null
run:
  dir: runs/llarp_harder
  total_steps: 72_000
  validate_every: 0
task:
  pool: 1000
  arrangements: 1000
  patience: 18
  require_stop: true
  # Were every mistake fatal from the start, it would never try a pick.
  forgiven: 20
policy:
  language: HuggingFaceTB/SmolLM2-360M-Instruct
  layers: null
  step_layers: 6
  # The examples are model-written, in training wordings.
  preamble: |+
    In the house: {arguments}.

    Person: The sofa needs a plum.
    Robot: Sure, I will move the plum to the sofa.

    Person: From the sink, fetch a clamp and place it in the left counter.
    Robot: Sure, I will move the clamp to the left counter.

    Person: Trade the sponge at the right counter for the pear at the black table.
    Robot: Sure, I will move the sponge to the black table, and the pear to the right counter.

    Person: Could you fetch my lego and set it on the TV stand?
    Robot: Sure, I will move the lego to the TV stand.

  prompt: "Person: {instruction}\nRobot: Sure, I will move the"
  adapter: none
  head: tied
  history: true
  validity: true
  cache_mb: 512
ppo:
  num_envs: 24
  rollout_steps: 24
  entropy_weight: 0.05
  verb_entropy_weight: 0
