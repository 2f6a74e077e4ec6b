"""Frozen backbones: loading them, running them on packed tokens, and their CPU kernels."""
