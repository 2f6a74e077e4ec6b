# TextWorld's simple games, with the defaults for any environment. docs/environments.md has the commands.
env: examples.textworld_games:TextWorld-v0
env_kwargs:
  folder: games/train
run:
  dir: runs/textworld
  eval_episodes: 0
