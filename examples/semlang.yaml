# SemLang's settings for each of eight GPUs: LLaVA-1.5 7B with LoRA spells its skills. Not yet run on a GPU.
preset: paper
run:
  dir: runs/semlang
  total_steps: 20_000_000
policy:
  language: llava-hf/llava-1.5-7b-hf
  lora_rank: 128
  lora_alpha: 32
  lora_dropout: 0.1
  # LLaVA's own tower is this one. Its connector would give 576 tokens a frame.
  vision: openai/clip-vit-large-patch14-336
  image_size: 336
  adapter: resampler
  tokens_per_frame: 4
  preamble: |+
    A robot has the skills nav, pick, place, open and close. They take: {arguments}.

  prompt: "Task: {instruction}\n"
  head: words
ppo:
  epochs: 2
  checkpoint_activations: true
