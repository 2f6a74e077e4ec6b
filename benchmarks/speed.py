"""The trainer's steps a second with no baseline beside it, on planner-length episodes.

python benchmarks/speed.py FILE.json [--profile] [the settings of `llarp train`]
"""

import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from language_rearrangement import training_episodes
from language_rearrangement.episodes.generator import TRAINING_EPISODES
from llarp import Policy
from llarp.bench.scripted import Scripted
from llarp.common.devices import described
from llarp.config.parsing import train_settings
from llarp.envs.rearrangement import training_envs
from llarp.training.distributed import joined
from llarp.training.learner import Learner

UPDATES = 3
"""One to warm up, one to time, and one to profile."""

if __name__ == "__main__":
    out = Path(sys.argv[1])
    settings = train_settings([w for w in sys.argv[2:] if w != "--profile"])
    with joined(settings.device, settings.rank_timeout) as ranks, ExitStack() as stack:
        batches = training_envs(settings, training_episodes(settings.task.pool or TRAINING_EPISODES))
        steps = (UPDATES + 1) * settings.ppo.rollout_steps
        envs = [Scripted(stack.enter_context(closing(env)), True, steps) for env in batches]
        skills = envs[0].metadata["skills"]
        policy = Policy(settings.policy, skills, device=settings.device, precision=settings.precision)
        learner = Learner(settings, policy, envs, ranks)
        learner.begin()
        learner.iterate()
        record = learner.iterate()
        device = policy.device
        found = {key: record[key] for key in ("steps_per_second", "collect_seconds", "update_seconds")}
        out.write_text(json.dumps(found := found | described(device, policy.language.precision)))
        if "--profile" in sys.argv:
            with torch.profiler.profile() as profile:
                learner.iterate()
            order = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
            table = profile.key_averages().table(sort_by=order, row_limit=30)
            out.write_text(json.dumps(found | {"profile": table.splitlines()}))
