"""`ppo.*`: the settings of collection and of the objectives. Reading them needs no torch."""

from dataclasses import dataclass

from llarp.config.schema import MOST_SIZE, Role, setting


@dataclass(kw_only=True)
class PPOSettings:
    num_envs: int = setting(32, "environments on each rank", least=1, most=MOST_SIZE)
    env_groups: int = setting(
        1, "2 lets half of them step while a GPU decides for the others", least=1, role=Role.NONE
    )
    env_workers: int | None = setting(
        None,
        "processes that step them; by default one each if env fails its seed's check, or a GPU's spare cores",
        least=0,
        most=1024,
        role=Role.NONE,
    )
    rollout_steps: int = setting(16, "steps of each environment between updates", least=1, most=MOST_SIZE)
    epochs: int = setting(1, "passes over each rollout", least=1)
    group_size: int = setting(
        8, "with algorithm=grpo, environments that play one episode", least=2, most=MOST_SIZE
    )
    minibatches: int = setting(4, "optimiser steps in each pass", least=1, most=MOST_SIZE)
    micro_batch_tokens: int = setting(
        4096, "most in one backward pass, with padding; for memory only", least=1, role=Role.NONE
    )
    checkpoint_activations: bool = setting(
        False, "recompute each layer in the backward pass, to save memory", role=Role.NONE
    )
    wait_for_share: float = setting(
        1.0, "slow ranks stop collecting once this share is done", least=0.01, most=1
    )
    optimiser: str = setting(
        "adamw",
        "muon whitens the steps of the weight matrices",
        choices=("adamw", "muon"),
        role=Role.LEARNING | Role.FIXED,
    )
    learning_rate: float = setting(1e-3, "of the optimiser", least=0)
    lora_learning_rate: float | None = setting(None, "LoRA's own; null for the same", least=0)
    vision_learning_rate: float | None = setting(
        None, "that of an encoder that learns, and of a VLM's connector; null for the same", least=0
    )
    demonstration_weight: float = setting(
        0.0, "of imitating run.demonstrations beside the objective", least=0
    )
    reference_weight: float = setting(0.0, "of the KL divergence from the policy without its LoRA", least=0)
    prior_weight: float = setting(
        0.0,
        "at the start, of a pull towards the skills whose names are like the instruction's words",
        least=0,
    )
    prior_share: float = setting(0.25, "of the run, in which that pull falls to 0", least=1e-6, most=0.9)
    self_imitation_weight: float = setting(
        0.0, "of imitating its own steps, each as far as it did better than expected", least=0
    )
    weight_decay: float = setting(0.0, "of the optimiser", least=0)
    anneal: bool = setting(True, "lower the learning rate and the entropy bonuses linearly to zero")
    gamma: float = setting(0.85, "discount", least=0, most=1)
    gae_lambda: float = setting(0.7, "of generalised advantage estimation", least=0, most=1)
    clip: float = setting(0.2, "bound on the probability ratio", least=0)
    value_clip: float | None = setting(
        None, "bound on a value's move from its old estimate; null for none", least=0
    )
    value_loss: str = setting("square", "of the value's error", choices=("square", "huber"))
    value_weight: float = setting(0.5, "of the value loss", least=0)
    entropy_weight: float = setting(0.03, "bonus on the entropy over skills", least=0)
    verb_entropy_weight: float = setting(0.01, "bonus on the entropy over verbs", least=0)
    max_gradient_norm: float = setting(0.5, "gradients are clipped to this", least=1e-6)
    normalise_advantages: bool = setting(True, "over each rollout")
    reward_clip: float | None = setting(
        None, "bound on a reward's size, for learning; null for none", least=0
    )
    normalise_returns: bool | None = setting(
        None, "divide each task's rewards by the size of its returns; null for only with several in env"
    )
    reward_scale: float = setting(0.1, "multiplies rewards before learning", least=0)
