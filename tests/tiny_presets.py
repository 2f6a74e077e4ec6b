"""Makes a preset or an example small enough for a test, and leaves its parts as they are."""

from tiny import SMALL_FEATURES
from vlms import saved_vlm

from llarp.config.parsing import train_settings

_ONE_UPDATE = (
    *("device=cpu", "wandb.mode=disabled", "run.total_steps=1", "run.eval_episodes=0"),
    *("world=builtin", "episodes=null", "env=null", "env_kwargs=null", "task.pool=4"),
    *("ppo.num_envs=2", "ppo.rollout_steps=2", "ppo.minibatches=1", "ppo.epochs=1"),
    *("policy.image_size=32", "policy.adapter_width=16", "policy.head_width=16", *SMALL_FEATURES),
)


def tiny_words(source, folder):
    policy = train_settings([source]).policy
    if policy.vision == "own":
        return [*_ONE_UPDATE, f"policy.language={saved_vlm('llava', folder / 'vlm')}"]
    models = [f"policy.{key}=random:tiny" for key, name in policy.language_models().items() if name]
    encoder = "random:test_resnet:stage0" if ":stage" in policy.vision else "random:test_vit"
    late = ["policy.step_layers=1"] * bool(policy.step_layers)
    return [*_ONE_UPDATE, *models, f"policy.vision={encoder}", "policy.layers=null", *late]
