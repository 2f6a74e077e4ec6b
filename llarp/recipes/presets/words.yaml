# a 135M model with LoRA spells its skills, for two cores
run:
  total_steps: 10_000
  validate_every: 0
  eval_episodes: 20
task:
  pool: null
  patience: 5
policy:
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: null
  lora_rank: 8
  # The examples are model-written, in training wordings.
  preamble: |+
    A robot with one hand does tasks, one skill a line.

    Task: Move the plate from the sink to the sofa.
    - nav sink
    - pick plate
    - nav sofa
    - place sofa

    Task: Bring the left counter a can from the black table.
    - nav black table
    - pick can
    - nav left counter
    - place left counter

  prompt: "Task: {instruction}\n"
  # A step's visual token stands where the examples have a dash.
  start_word: "-"
  head: words
  words:
    critic_share: 0
ppo:
  num_envs: 16
  rollout_steps: 12
  minibatches: 4
  micro_batch_tokens: 1024
  lora_learning_rate: 5.0e-4
  entropy_weight: 0.003
  verb_entropy_weight: 0
  max_gradient_norm: 1
