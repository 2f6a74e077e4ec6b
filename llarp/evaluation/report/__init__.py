"""Self-contained HTML pages of one evaluation, or of several side by side."""
