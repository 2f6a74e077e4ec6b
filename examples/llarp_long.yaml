# llarp with a 1.7B model, for two cores and 11 GB of memory.
preset: llarp
run:
  dir: runs/llarp_long
policy:
  language: HuggingFaceTB/SmolLM2-1.7B-Instruct
  cache_mb: 2560
