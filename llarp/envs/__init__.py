"""What the learner asks of an environment, and the environments that settings can name."""
