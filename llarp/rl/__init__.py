"""Collecting experience, and the objectives that learn from it."""
