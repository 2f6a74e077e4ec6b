"""Device mistakes, caught without a GPU. The meta device has shapes and no values, and is not the CPU."""

import dataclasses
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tiny import SMOKE, TIED, VARIANTS, collector_of, objective_of, saved_llama, tiny_env, tiny_policy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import llarp
from llarp.bench.plain import PlainActor, PlainPolicy
from llarp.common.devices import fused_attention
from llarp.evaluation.chat.local import LocalChat
from llarp.evaluation.chat.protocol import Question
from llarp.policy.decoders.flat import FlatDecoder
from llarp.rl.collection import Collector, collect

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "bincount"}


class Mistake(Exception):
    pass


class LikeAGpu(TorchDispatchMode):
    """Refuses what would fail on a GPU, or make the host wait for it. A queued copy arrives as ones."""

    fetches = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        on_device = any(x.is_meta for x in tensors)
        if name == "_to_copy" and (options.get("device") or tensors[0].device) != tensors[0].device:
            if not options.get("non_blocking"):
                raise Mistake(f"a copy to {options['device']} that waits")
            if on_device:
                self.fetches += 1
                return torch.ones(tensors[0].shape, dtype=tensors[0].dtype)
        elif on_device and any(x.is_cpu and x.ndim for x in tensors):
            raise Mistake(f"{name} mixes devices")
        by_mask = name.startswith("index") and any(
            x.dtype == torch.bool for x in tree_leaves(arguments[1:2]) if isinstance(x, torch.Tensor)
        )
        if on_device and (name in READS or by_mask):
            raise Mistake(f"{name} is read by the host")
        return operation(*arguments, **options)


class NoLists(TorchFunctionMode):
    """On a GPU a list becomes a tensor by a copy that waits. Here that never reaches the dispatcher."""

    def __torch_function__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function.__name__ in ("__getitem__", "__setitem__") and arguments[0].is_meta:
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if any(isinstance(part, list | np.ndarray) for part in index):
                raise Mistake("an index from the host, which waits")
        if function.__name__ in ("tensor", "new_tensor") and result.is_meta:
            raise Mistake("a tensor from the host, which waits")
        return result


@contextmanager
def on_meta():
    with patch("llarp.policy.backbones.choose_device", return_value=torch.device("meta")):
        yield


def meta_policy(env, **settings):
    with on_meta():
        return llarp.Policy(
            dataclasses.replace(SMOKE.policy, **settings), env.metadata["skills"], precision="bf16"
        )


def train_once(policy, length=9):
    """Returns the fetches that collecting took."""
    collectors = [collector_of(tiny_env(patience=3), policy, seed) for seed in (0, 1)]
    with NoLists(), LikeAGpu() as mode:
        rollout = collect(collectors, length, np.random.default_rng(0))
        fetches, objective = mode.fetches, objective_of(policy)
        objective.add_targets(rollout)
        objective.set_gradients(rollout, rollout.segments)
    assert rollout.finished
    assert all(weight.grad.is_meta for weight in policy.deciding_parameters())
    return fetches


CASES = VARIANTS | {
    "tied": TIED,
    "trust and whereabouts": TIED | {"whereabouts": True, "trust": True, "adapter": "mlp"},
    "tied through every layer": TIED | {"step_layers": None},
    "lstm": {"head": "flat", "core": "lstm"},
}


@pytest.mark.parametrize("case", CASES)
def test_collecting_and_learning_stay_on_the_device_but_for_one_fetch_a_step(case):
    assert train_once(meta_policy(tiny_env(), **CASES[case])) == 2 * 9


def test_a_reply_waits_for_the_device_only_while_new_instructions_are_prefilled():
    env = tiny_env()
    policy = meta_policy(env, **TIED, replies=True)
    with patch("llarp.policy.reply.to_host", lambda x: [1] * len(x)):
        assert train_once(policy) == 2 * 9


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda hidden: hidden + torch.ones(hidden.shape[1]), "mixes devices"),
        (lambda hidden: hidden[:, list(range(hidden.shape[1]))], "an index from the host"),
        (lambda hidden: hidden * hidden.sum().item(), "read by the host"),
        (lambda hidden: hidden + hidden[hidden > 0].sum(), "read by the host"),
        (lambda hidden: hidden.cpu(), "waits"),
    ],
)
def test_a_planted_mistake_is_caught(mistake, message):
    policy, forward = meta_policy(tiny_env(), head="flat"), FlatDecoder.forward
    collector = collector_of(tiny_env(), policy)
    planted = patch.object(FlatDecoder, "forward", lambda self, x, *rest: forward(self, mistake(x), *rest))
    with planted, NoLists(), LikeAGpu(), pytest.raises(Mistake, match=message):
        collect([collector], 1, np.random.default_rng(0))


def act(_):
    collector_of(tiny_env(), tiny_policy(tiny_env(), vision="random:test_vit"))


def run_the_baseline(_):
    settings = dataclasses.replace(SMOKE.policy, vision="random:test_vit")
    env = tiny_env()
    Collector(env, PlainActor(PlainPolicy(settings, env.metadata["skills"]), env.num_envs)).begin(0)


def chat(folder):
    _, tokenizer = saved_llama(folder, ["?", "the", "apple", "sofa"], pad_token="?")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    LocalChat(str(folder), False, 2, "cpu", "fp32").answer([Question([("user", "the apple")])])


@pytest.mark.parametrize("work", [act, run_the_baseline, chat])
def test_off_the_cpu_no_attention_may_choose_cudnn(work, tmp_path, monkeypatch):
    # Stock transformers reads its masks, which the meta device does not have. So the CPU stands in.
    monkeypatch.setattr("llarp.common.devices.nullcontext", lambda: fused_attention(torch.device("meta")))
    allowed = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), options=None):
            # An encoder is tried on one frame as it is built, before it goes to its device.
            if function is torch.nn.functional.scaled_dot_product_attention and (
                allowed or work is chat or len(arguments[0]) > 1
            ):
                allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*arguments, **(options or {}))

    with Watching():
        work(tmp_path)
    assert (len(allowed) > 1, any(allowed), torch.backends.cuda.cudnn_sdp_enabled()) == (True, False, True)
