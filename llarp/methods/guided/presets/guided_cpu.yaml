# it has a 360M model write a plan, and a 135M model follow it, on two cores
policy:
  head: grounded
  reader: HuggingFaceTB/SmolLM2-360M-Instruct
