"""What the benchmark and the trainer both stand on: errors, files and compiled loops. It imports neither."""
