"""A reward from a frozen language model: see `payments.py`."""
