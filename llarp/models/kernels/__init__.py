"""Faster ways to compute what a frozen layer does. Nothing here is needed to understand a model."""
