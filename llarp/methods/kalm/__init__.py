"""KALM: a fine-tuned LLM imagines rollouts, and a small policy learns from them offline. See docs/methods.md."""
