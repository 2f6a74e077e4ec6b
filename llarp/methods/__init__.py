"""Three other ways to use an LLM in RL. They build on the rest of `llarp`, which imports none of them."""
