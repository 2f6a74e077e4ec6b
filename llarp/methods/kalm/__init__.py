"""KALM: a fine-tuned LLM imagines rollouts, which a small policy learns from offline. See docs/methods.md."""
