# SmolLM2-135M with heads that name objects, and policies that point at them, on two cores.
data:
  consistent: true
grounding:
  layers: null
  heads: names
  epochs: 1
  learning_rate: 2.0e-4
  head_rate: 1.0e-3
offline:
  network: pointer
  seeds: 1
  annealed: true
  updates: 3000
  bc_rate: 4.0e-3
  cql_rate: 4.0e-3
