"""What a run says of itself as it starts, in words that can be typed."""

from llarp.config.settings import TrainSettings
from llarp.policy.policy import Policy

_OF_POLICY = "language", "layers", "step_layers", "lora_rank", "vision", "adapter", "head", "blind"
_OF_PPO = "optimiser", "learning_rate", "gamma", "num_envs", "rollout_steps", "epochs", "normalise_returns"


def what_runs(settings: TrainSettings, built: Policy) -> str:
    """The policy's parts and features, and how it learns."""
    policy = {name: getattr(settings.policy, name) for name in _OF_POLICY}
    names = [place.rpartition(".")[2] for place in built.extensions]
    policy |= {name: True for name in names if getattr(settings.policy, name, None) is True}
    policy["extensions"] = ",".join(settings.policy.extensions or ())
    ppo = {name: getattr(settings.ppo, name) for name in _OF_PPO}
    return "\n".join(
        f"{section}: " + " ".join(f"{name}={'true' if x is True else x}" for name, x in values.items() if x)
        for section, values in (("policy", policy), ("ppo", ppo))
    )
