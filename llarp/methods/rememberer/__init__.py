"""Rememberer: a frozen LLM acts from retrieved experience; only a table learns. See docs/methods.md."""
