"""Judges from a frame's patches whether each pick would work. See `llarp.training.looking`.

Shapes: N frames, P patches, C features of a patch, O objects (one for each pick).
"""

import math

import torch
from torch import Tensor, nn

_WIDTH = 128
_FIRST_GUESS = 0.25


class Sight(nn.Module):
    def __init__(self, features: int, objects: int) -> None:
        super().__init__()
        self.names = nn.Sequential(nn.Linear(features, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, objects))
        """For a patch, the log odds of each object against none."""
        # Trust starts at nothing, so an object that training never picks gets the first guess everywhere.
        self.trust = nn.Parameter(torch.zeros(objects))
        self.guess = nn.Parameter(torch.full([objects], math.log(_FIRST_GUESS / (1 - _FIRST_GUESS))))

    def forward(self, patches_NPC: Tensor) -> Tensor:
        """The log odds NO that each pick works."""
        with torch.no_grad():
            best_NO = self.log_probabilities(patches_NPC)[..., :-1].amax(dim=1)
        return self.guess + self.trust * (best_NO.clamp_min(-6) + 2)

    def log_probabilities(self, patches: Tensor) -> Tensor:
        """Of each object, and last of none."""
        return nn.functional.pad(self.names(patches.float()), (0, 1)).log_softmax(dim=-1)
