# llarp's tied decoder on BabyAI-GoToLocal, from pixels. It needs `pip install minigrid`.
preset: llarp
env: BabyAI-GoToLocal-v0
run:
  dir: runs/llarp_babyai
  total_steps: 50_000
  eval_episodes: 500
policy:
  preamble: null
  prompt: "Task: {instruction}\nNext comes the"
  replies: false
  whereabouts: false
  gives_way: false
  step_layers: 2
  history_counts: false
  trust: false
  image_size: 56
  grid: 7
  relevance: true
ppo:
  epochs: 1
  minibatches: 8
  learning_rate: 1.0e-3
  self_imitation_weight: 0
  gamma: 0.9
  gae_lambda: 0.8
  entropy_weight: 0.01
  verb_entropy_weight: 0
  reward_scale: 1
