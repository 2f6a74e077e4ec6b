"""Run by torchrun on two ranks. Writes what each rank saw to rank<N>.json."""

import copy
import dataclasses
import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import tasks  # noqa: F401
import torch
from tiny import FEATURED, SMOKE, TIED, rollouts, tiny_env, tiny_policy
from vlms import saved_vlm

from llarp import train
from llarp.common.ranks import Ranks
from llarp.config.settings import JudgeSettings
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.policy.decoders.settings import WordsSettings
from llarp.rl.ppo import PPO
from llarp.training.distributed import joined
from llarp.training.learner import Learner
from llarp_base.errors import RunError


def gradient(policy, rollout, segments, ranks):
    """As if the other segments had never been played."""
    part = copy.copy(rollout)
    part.columns = rollout.columns | {"acted": torch.zeros_like(rollout["acted"])}
    for segment in segments:
        part["acted"][segment.time : segment.time + segment.length, segment.row] = 1
    objective = PPO(policy, SMOKE.ppo, ranks)
    objective.add_targets(part)
    objective.set_gradients(part, segments)
    return torch.cat([weight.grad.flatten() for weight in policy.deciding_parameters()])


with joined("cpu", timeout=120) as ranks:
    policy = tiny_policy(tiny_env())
    # Both ranks make both batches, of very different sizes, so that each can also do the work alone.
    rollout = rollouts(tiny_env(6), policy)(6)
    mine = [segment for segment in rollout.segments if (segment.row > 0) == ranks.rank]
    together, own = (gradient(policy, rollout, mine, those) for those in (ranks, Ranks()))
    alone = gradient(policy, rollout, rollout.segments, Ranks())

    env = tiny_env()
    settings = dataclasses.replace(
        SMOKE, ppo=dataclasses.replace(SMOKE.ppo, wait_for_share=0.5, minibatches=6)
    )
    learner, steps_taken = Learner(settings, policy, [env], ranks), []
    learner.begin()
    episodes, step = [task.episode.id for task in env.tasks.values()], env.step

    def slow_step(skills):
        steps_taken[-1] += 1
        # Rank 1 waits until rank 0 has ended this rollout.
        while ranks.rank == 1 and ranks.count(0) <= 2 * learner.progress.updates:
            time.sleep(0.01)
        return step(skills)

    env.step, records = slow_step, []
    for _ in range(3):
        steps_taken.append(0)
        records.append({key: value for key, value in learner.iterate().items() if "second" not in key})

    # With one row and one step, the ranks' episodes time out at other updates.
    single = dataclasses.replace(SMOKE, ppo=dataclasses.replace(SMOKE.ppo, rollout_steps=1))
    policies = [policy, tiny_policy(env, **TIED, trust=True, background=True)]
    for each in policies:
        learner = Learner(single, each, [tiny_env(1, max_steps=1 + ranks.rank)], ranks)
        learner.begin()
        assert [learner.iterate()["steps"] for _ in range(3)] == [2, 4, 6]

    # Muon on unlike processors: only one of them multiplies in bf16.
    fast = {"optimiser": "muon", "prior_weight": 1, "normalise_returns": True, "rollout_steps": 2}
    policies.append(tiny_policy(env))
    with patch("llarp.rl.optimisers.cpu_has_bf16", return_value=ranks.rank == 0):
        with_muon = dataclasses.replace(SMOKE, ppo=dataclasses.replace(SMOKE.ppo, **fast))
        learner = Learner(with_muon, policies[-1], [tiny_env(2)], ranks)
    learner.begin()
    assert learner.iterate()["prior_loss"] > 0
    assert learner.progress.squared_returns[0][0] == learner.progress.steps == 8

    # A VLM that reasons and spells, and imitates an expert beside its own steps.
    vlm = {
        "language": saved_vlm("qwen2_vl", Path(f"vlm{ranks.rank}")),
        "vision": "own",
        "tune_vision": "lora",
    }
    policies.append(tiny_policy(env, head="words", words=WordsSettings(reasoning_tokens=1), **vlm))
    mixed = dataclasses.replace(
        SMOKE, ppo=dataclasses.replace(SMOKE.ppo, rollout_steps=2, demonstration_weight=1)
    )
    learner = Learner(mixed, policies[-1], [tiny_env(2)], ranks, demonstrations=tiny_env(2))
    learner.begin()
    assert learner.iterate()["demonstration_loss"] > 0
    assert learner.progress.demonstration_steps == learner.progress.steps == 8

    # Each rank sees other numbers, and both keep the moments of all.
    dial = GymnasiumBatch("Dial-v0", 1 + ranks.rank, image_size=32)
    policies.append(tiny_policy(dial))
    learner = Learner(SMOKE, policies[-1], [dial], ranks)
    learner.begin()
    assert learner.iterate()["steps"] == policies[-1].step_embeddings.vector.count

    # Each rank's judge has its own episodes and answers.
    judged = dataclasses.replace(single, judge=JudgeSettings(model="random:tiny"))
    learners = [
        Learner(judged, tiny_policy(env), [tiny_env(1, max_steps=2 + ranks.rank)], ranks) for _ in range(2)
    ]
    learners[0].begin()
    assert learners[0].iterate()["judge_questions"] == 4
    learners[1].restore(learners[0].snapshot())
    unbroken, resumed = (
        [[x for key, x in each.iterate().items() if key.startswith("judge")] for _ in range(4)]
        for each in learners
    )
    assert unbroken == resumed
    policies.append(learners[1].policy)

    failure = None
    try:
        with ranks.together():
            if ranks.rank == 1:
                raise RunError("only here")
    except RunError as error:
        failure = ranks.all_have(error) and str(error)
    assert not ranks.all_have(RunError("only here"))

    trained = torch.cat(
        [tensor.detach().double().flatten() for p in policies for tensor in p.saved_tensors().values()]
    )
    seen = {
        "gradient_error": float((together - alone).norm() / alone.norm()),
        "own_gradient_error": float((own - alone).norm() / alone.norm()),
        "failure": failure,
        "episodes": episodes,
        "steps_taken": steps_taken,
        "records": records,
        "weights": hashlib.sha256(trained.numpy().data).hexdigest(),
    }
    Path(f"rank{ranks.rank}.json").write_text(json.dumps(seen))

# A program may catch an error, and go on.
with patch("torch.distributed.destroy_process_group") as leave, suppress(RunError), joined("cpu", 60):
    raise RunError
assert not leave.called, "under NCCL that would wait for the other ranks, with the cause still unprinted"

# Only rank 0 writes a validation, and it cannot.
short = "run.total_steps=12", "run.validate_every=8", "run.validation_episodes=1", "ppo.rollout_steps=2"
words = "preset=smoke", "device=cpu", "run.dir=run", "run.eval_episodes=0", "ppo.num_envs=2", "task.pool=4"
with patch("llarp.evaluation.folder.write", side_effect=RunError("the disk is full")):
    metrics = train([*words, *FEATURED, *short]).metrics
Path(f"validated{ranks.rank}.json").write_text(json.dumps([line["steps"] for line in metrics]))

# A program may train and then evaluate, with one rank late for the second.
time.sleep(ranks.rank)
with joined("cpu", 60) as again:
    Path(f"again{again.rank}.json").write_text(json.dumps([again.count(0), again.gather(again.rank)]))
