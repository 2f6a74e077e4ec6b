"""What a run says of itself as it starts, in words that can be typed."""

from llarp.config import schema
from llarp.config.settings import TrainSettings

_OF_POLICY = "language", "layers", "step_layers", "lora_rank", "vision", "adapter", "head", "extensions"
_OF_PPO = "optimiser", "learning_rate", "gamma", "num_envs", "rollout_steps", "epochs", "normalise_returns"


def what_runs(settings: TrainSettings) -> str:
    """The policy's parts, every switch of it that is on, and how it learns."""
    policy = {name: getattr(settings.policy, name) for name in _OF_POLICY}
    policy |= {name: x for name, x in schema.values(settings.policy).items() if x is True}
    ppo = {name: getattr(settings.ppo, name) for name in _OF_PPO}
    return "\n".join(
        f"{section}: " + " ".join(f"{name}={'true' if x is True else x}" for name, x in values.items() if x)
        for section, values in (("policy", policy), ("ppo", ppo))
    )
