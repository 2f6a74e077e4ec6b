# The preset llarp with more episodes and steps. Sized by arithmetic for an hour on two cores; not yet run whole.
preset: llarp
run:
  total_steps: 288_000
task:
  pool: 4000
policy:
  cache_mb: 2048
