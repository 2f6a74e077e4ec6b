"""Catches device mistakes without a GPU. The meta device has shapes and no values, and is not the CPU."""

import dataclasses
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from tiny import SMOKE, collectors_of, objective_of, tiny_env
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import llarp
from llarp.rl.collection import collect

LENGTH = 6
"""Of a rollout, in which each episode ends and the next begins."""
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


def train_once(policy):
    """Returns the fetches that collecting took."""
    collectors = collectors_of([tiny_env(patience=3) for _ in range(2)], policy)
    with NoLists(), LikeAGpu() as mode:
        rollout = collect(collectors, LENGTH, np.random.default_rng(0))
        fetches, objective = mode.fetches, objective_of(policy)
        objective.add_targets(rollout)
        objective.set_gradients(rollout, rollout.segments)
    assert rollout.finished
    assert all(weight.grad.is_meta for weight in policy.deciding_parameters())
    return fetches
