"""Episodes of any agent as a Minari dataset, and such a dataset as something to learn from."""
