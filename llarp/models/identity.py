"""Tells whether a policy's frozen models are still those that it was trained with."""

import os

from llarp import contents
from llarp.models.checks import loading
from llarp.models.encoders import split_stage
from llarp.models.loading import weights_of
from llarp.settings import PolicySettings


def local_contents(settings: PolicySettings) -> dict[str, str]:
    """A digest for each setting that names a model on this machine."""
    found = {}
    for key in ("language", "reader", "vision", "vision_file"):
        if name := getattr(settings, key):
            path, stage = split_stage(name)
            with loading("model", name, f"policy.{key}"):
                digest = contents.of_model(*dict.fromkeys([os.path.expanduser(path), weights_of(path)]))
            if digest:
                found[f"policy.{key}"] = digest if stage is None else f"{digest}:stage{stage}"
    return found
