"""Additions to the paper's model that suit any task. `settings.py` lists them."""
