# The defaults: SmolLM2-135M, on two cores.
