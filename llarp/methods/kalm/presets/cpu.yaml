# The defaults: the first layers of SmolLM2-135M, on two cores.
