# One-object moves with SmolLM2-360M-Instruct, on two cores.
default_model: HuggingFaceTB/SmolLM2-360M-Instruct
families: [move]
offers: true
brief: true
steps: 8
memory:
  likeness: stage
  # With a low discount, only a skill that reaches a subgoal, for 5, is worth 4.
  gamma: 0.25
  least_value: 4.0
  distinct: true
  examples: 4
training:
  planned: 100
  tasks: 40
  epochs: 1
