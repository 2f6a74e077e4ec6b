"""Tiny policies and environments."""

import dataclasses

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from language_rearrangement.envs import RearrangementVectorEnv
from llarp import Actor, Policy
from llarp.common.ranks import Ranks
from llarp.config.parsing import train_settings
from llarp.envs.protocol import interface_of
from llarp.policy.spans import Spans
from llarp.rl.collection import Collector, collect
from llarp.rl.optimisers import make_optimiser
from llarp.rl.ppo import PPO

PLAIN = {"head": "flat", "step_layers": None, "preamble": None, "prompt": "{instruction}"}
PLAIN |= dict.fromkeys(("history", "whereabouts", "validity", "replies", "trust"), False)
PLAIN |= {"adapter": "auto", "history_counts": True}
"""What makes the preset smoke the paper's architecture."""
PLAIN_WORDS = [f"policy.{key}={'null' if value is None else value}" for key, value in PLAIN.items()]
SMOKE = train_settings(["preset=smoke", *PLAIN_WORDS])


VARIANTS = {
    "flat": {},
    "tied decoder": {"head": "tied", "history": True},
    "resampler": {"tokens_per_frame": 3, "vision": "random:test_vit"},
    "lora and prompt": {"lora_rank": 2, "prompt": "Task: {instruction} Frames:"},
}
TIED = {"head": "tied", "step_layers": 1, "preamble": "With {arguments}:"}
TIED |= dict.fromkeys(("history", "validity", "relevance"), True)


def tiny_env(rows=4, **options):
    return RearrangementVectorEnv(rows, image_size=SMOKE.policy.image_size, **options)


def collector_of(env, policy, seed=0, **options):
    collector = Collector(env, Actor(policy, env.num_envs, **options))
    collector.begin(seed)
    return collector


def rollouts(env, policy, seed=0):
    """A function from a length to the next rollout."""
    collector, rng = collector_of(env, policy, seed), np.random.default_rng(seed)
    return lambda length: collect([collector], length, rng)


def whole(rollout):
    return rollout.spans(rollout.segments)


def spans_of(*spans):
    """Each is a trajectory, a start and a stop."""
    trajectories, starts, stops = zip(*spans, strict=True)
    return Spans(trajectories, np.array(starts), np.array(stops))


def each_span(spans):
    return list(zip(spans.trajectories, spans.start_B.tolist(), spans.stop_B.tolist(), strict=True))


def objective_of(policy, kind=PPO, **settings):
    return kind(policy, dataclasses.replace(SMOKE.ppo, **settings), Ranks())


def updates(policy, **settings):
    """A function that learns from a rollout."""
    objective, rng = objective_of(policy, **settings), np.random.default_rng(0)
    optimiser = make_optimiser(policy, objective.settings)
    return lambda rollout: objective.update(rollout, optimiser, rng)


def tiny_policy(env, shaken=True, **settings):
    """`shaken` moves the weights off their start, where the outputs hardly depend on the inputs."""
    torch.manual_seed(0)
    precision = "fp32" if settings.get("step_layers") else "auto"
    policy = Policy(
        dataclasses.replace(SMOKE.policy, **settings),
        env.metadata["skills"],
        interface=interface_of(env),
        precision=precision,
    )
    policy.translation = {task: its.as_json() for task, its in env.metadata.get("translation", {}).items()}
    if shaken:
        for weight in policy.trained_parameters().values():
            weight.data += 0.1 * torch.randn_like(weight)
    return policy


def saved_llama(folder, words, pieces=r"\w+|\S", **tokeniser):
    """A random LLaMA in `folder`, whose tokens are `words`. `pieces` matches each token of a text."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(words), eos_token_id=None, initializer_range=0.5, **sizes)
    )
    model.save_pretrained(folder)
    splitter = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token=words[0]))
    splitter.pre_tokenizer = pre_tokenizers.Split(Regex(pieces), "removed", invert=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, **tokeniser)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer
