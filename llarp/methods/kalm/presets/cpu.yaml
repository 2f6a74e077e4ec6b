# The first layers of SmolLM2-135M, and policies that point at objects, on two cores.
data:
  consistent: true
offline:
  network: pointer
  annealed: true
  updates: 3000
  bc_rate: 4.0e-3
  cql_rate: 4.0e-3
