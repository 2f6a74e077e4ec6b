device: cpu
precision: fp32
imports: null
world: builtin
env: null
measure: auto
env_kwargs: null
shard: false
rank_timeout: 1800.0
habitat:
  python: null
  data: data
  config: null
  workers: null
  gpu: null
  timeout: 300.0
  restarts: 3
  recorded_reach: true
episodes: null
tasks: null
env_weights: null
algorithm: ppo
algorithm_settings: null
compile: false
run:
  dir: no_adapter
  seed: 0
  total_steps: 32
  imitation_steps: 0
  demonstrations: null
  start_from: null
  checkpoint_every: 2
  keep_every: 0
  validate_every: 0
  validation_episodes: 8
  eval_episodes: 0
  evaluate_on: null
task:
  reward: paper
  families: null
  pool: 100
  arrangements: 1
  require_stop: false
  forgiven: 0
  patience: 20
policy:
  preprocessing: library
  language: random:tiny
  layers: null
  step_layers: 1
  int8_prefill: false
  int8_steps: false
  pretrained: all
  lora_rank: 0
  lora_alpha: null
  lora_dropout: 0.0
  lora_targets: null
  train_language: false
  core: transformer
  prompt: '{instruction}'
  preamble: null
  step_prompt: null
  memory_steps: 1000
  cache_mb: 128
  reader: null
  vision: random:test_resnet:stage0
  vision_file: null
  image_size: 32
  patch_pixels: 8
  tune_vision: frozen
  tune_connector: trained
  vision_lora_rank: 8
  random_connector: false
  frame_cache_mb: 0
  blind: false
  adapter: auto
  adapter_settings: null
  adapter_width: 8
  tokens_per_frame: 1
  start_word: null
  grid: 4
  cell_width: 16
  resampler:
    most_width: 512
    layers: 2
    most_heads: 8
  own_state: true
  history: true
  history_counts: false
  whereabouts: true
  hand_gain: 2.0
  validity: true
  learned_validity:
    width: 8
    variance_floor: 0.01
    lowest_score: -8.0
    middle_score: -2.0
    first_trust: 0.3
    gain: 3.0
    half_known: 40.0
    rate_scale: 8.0
    passes: 2
    batch: 128
    examples: 64
    changed_patches: 6
    least_change: 0.1
    new_view: 0.25
    own_body: 0.2
  relevance: false
  learned_relevance:
    width: 32
    variance_floor: 0.01
    threshold: 1.7
    sharpness: 3.0
    token_gain: 10.0
    place_gain: 5.0
    rate_scale: 8.0
    passes: 8
    batch: 32
    examples: 512
  background: false
  trust: false
  learned_trust:
    blind_share: 0.5
    half_distance: 3.0
    sharpness: 8.0
    variance_floor: 1.0e-06
    rate: 0.1
  replies: false
  reply:
    held_line: ' {argument} to the'
    empty_line: ' {argument} from the'
    next_line: ' {argument}, the'
    most_lines: 4
    least_weight: 0.1
  learned_background:
    rate: 0.15
    variance_floor: 0.0001
  head: tied
  head_settings: null
  head_width: 8
  tied:
    prior_share: 0.5
    last_token_weight: 0.5
    reply_share: 0.9
    left_discount: 2.0
    feature_gain: 3.0
    verb_gain: 0.3
    sharpness_gain: 0.2
    gate_bias: 1.0
    hidden_gain: 0.5
    summary_gain: 2.0
    entropy_gain: 0.5
    state_gain: 2.0
    sighting_gain: 2.0
    done_discount: 8.0
  words:
    answer: null
    reasoning_tokens: 0
    reasoning: ' Thought:{reasoning}

      Action:'
    reasoning_weight: 0.3
    temperature: 1.0
    critic_share: 1.0
  extensions: null
  extension_settings: null
ppo:
  num_envs: 2
  env_groups: 1
  env_workers: null
  rollout_steps: 4
  epochs: 1
  group_size: 8
  minibatches: 2
  micro_batch_tokens: 4096
  checkpoint_activations: false
  wait_for_share: 1.0
  learning_rate: 0.001
  lora_learning_rate: null
  vision_learning_rate: null
  demonstration_weight: 0.0
  reference_weight: 0.0
  weight_decay: 0.0
  anneal: true
  gamma: 0.85
  gae_lambda: 0.7
  clip: 0.2
  value_clip: null
  value_loss: square
  value_weight: 0.5
  entropy_weight: 0.05
  verb_entropy_weight: 0.0
  max_gradient_norm: 0.5
  normalise_advantages: true
  reward_clip: null
  reward_scale: 0.1
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
  name: null
  tags: null
  notes: null
  timeout: 60.0
