"""Offline policies from real rollouts: alone, plus imagined ones, and plus the planner's for those goals."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import torch
from rich.console import Console

from language_rearrangement import Episode, evaluation_episodes, training_episodes
from language_rearrangement.envs import RearrangementVectorEnv
from llarp.common.devices import choose_device, choose_reading_dtype
from llarp.config.settings import EvalSettings
from llarp.evaluation.report import comparison, page
from llarp.methods.experiment import Evaluation, Experiment, begun
from llarp.methods.kalm import imagination, offline
from llarp.methods.kalm.naming import NamingWorldModel
from llarp.methods.kalm.rollouts import Rollout, played, replayed
from llarp.methods.kalm.settings import TEST_SPLITS, KalmSettings
from llarp.methods.kalm.world_model import WorldModel
from llarp.methods.sentences import Sentences
from llarp.methods.tables import Rows, gap_between, mean_of, percent_of
from llarp_base.errors import blame

_IMAGINED = "imagined", "consistent"
_TRAINING_SPLITS = "train", "new_scenes"
_ROWS = 64


def compare(
    settings: KalmSettings, sources: Sequence[str], new_splits: Sequence[str], console: Console
) -> None:
    data = settings.data
    seed = settings.run.seed
    device = choose_device(settings.device)
    torch.manual_seed(seed)
    sentences = Sentences(settings.encoder)
    embed = sentences.by_token if settings.offline.network == "pointer" else sentences
    kind = NamingWorldModel if settings.grounding.heads == "names" else WorldModel
    model = kind(settings.grounding) if set(sources) & set(_IMAGINED) else None
    with begun(settings, console, "report.html") as experiment:
        experiment.rests_on_model("encoder", settings.encoder)
        if model:
            experiment.rests_on_model("grounding.model", settings.grounding.model)
        console.print(f"Playing {data.real:,} real rollouts.")
        real = [played(episode, data.random_share) for episode in training_episodes(data.real, seed)]
        goals = new_goals(new_splits, data.new, settings.test.seed + 1 + seed)
        added: dict[str, list[Rollout]] = {"real": []}
        tables: dict[str, Rows] = {}
        if model:
            stored = experiment.once(
                "imagined", partial(_imagine, model.to(device), real, goals, settings, experiment)
            )
            with blame(str(experiment.path / "imagined.json")):
                kept = [n for n, r in enumerate(stored) if r.pop("consistent", False)]
                imagined = [Rollout(**r | {"states": list(map(tuple, r["states"]))}) for r in stored]
                added |= {"imagined": imagined, "consistent": [imagined[n] for n in kept]}
                tables["Imagined rollouts, %"] = _replay_rows(goals, imagined)
            if kept:
                title = f"The {len(kept):,} consistent ones, %"
                tables[title] = _replay_rows([goals[n] for n in kept], added["consistent"])
        if "planner" in sources:
            added["planner"] = list(map(played, goals))

        def agent(
            algorithm: str, source: str, its_seed: int, env: RearrangementVectorEnv
        ) -> offline.OfflineAgent:
            network = offline.train(
                algorithm, real + added[source], embed, settings.offline, its_seed, device
            )
            return offline.OfflineAgent(network, embed, env)

        test = EvalSettings(
            splits=[*_TRAINING_SPLITS, *TEST_SPLITS],
            count=settings.test.count,
            seed=settings.test.seed,
            num_envs=_ROWS,
        )
        scored: dict[tuple[str, str], list[Evaluation]] = {}
        for its_seed, algorithm, source in product(
            range(seed, seed + settings.offline.seeds), offline.ALGORITHMS, sources
        ):
            about = {
                "model": f"{settings.grounding.model}, layers={settings.grounding.layers}"
                if source in _IMAGINED
                else None,
                "learned_from": "imitation" if algorithm == "bc" else "imitation and reward",
                "training": [] if source == "real" else [{"evaluation_splits": new_splits}],
            }
            name = f"{algorithm}-{source}-{its_seed}"
            make_agent = partial(agent, algorithm, source, its_seed)
            scored.setdefault((algorithm, source), []).append(
                experiment.evaluation(name, test, make_agent, about)
            )
        methods = [comparison.method_of(_label(*key), evaluations) for key, evaluations in scored.items()]
        experiment.write("report.html", page.filled(methods).encode())
        tables["Success, %"] = _success_rows(scored, new_splits)
        notes = [
            "Built-in world, generated episodes. Every policy is privileged: it reads the simulator's state.",
            f"New goals: {', '.join(new_splits)}. Only the untouched splits test zero-shot generalisation.",
            "In brackets: 95% intervals, given this one grounded model and these episodes.",
            "Those of success are over the policies' seeds, and report.html has those over episodes.",
        ]
        experiment.conclude(tables, notes)


def new_goals(splits: Sequence[str], count: int, seed: int) -> list[Episode]:
    """Episodes of each split in turn."""
    pools = [evaluation_episodes(split, count, seed) for split in splits]
    return [pools[n % len(pools)][n // len(pools)] for n in range(count)]


def _imagine(
    model: WorldModel,
    real: Sequence[Rollout],
    goals: Sequence[Episode],
    settings: KalmSettings,
    experiment: Experiment,
) -> list[dict[str, Any]]:
    def log(metrics: Mapping[str, float]) -> None:
        experiment.log(metrics)
        experiment.console.print(
            f"Grounding, update {metrics['update']}: loss {metrics['grounding/total_loss']:.2f}."
        )

    in_bf16 = choose_reading_dtype(settings.precision, model.device) == torch.bfloat16
    imagination.ground(model, real, settings.grounding, random.Random(settings.run.seed), in_bf16, log)
    return [
        asdict(rollout)
        | ({"consistent": imagination.is_consistent(model, rollout)} if settings.data.consistent else {})
        for rollout in imagination.imagine(model, goals, settings.data.steps)
    ]


def _replay_rows(goals: Sequence[Episode], imagined: Sequence[Rollout]) -> Rows:
    by_split: dict[str, list[dict[str, float]]] = {}
    for episode, rollout in zip(goals, imagined, strict=True):
        outcome = replayed(episode, rollout.skills, rollout.states) | {"claimed success": rollout.success}
        by_split.setdefault(episode.split, []).append(outcome)
    return {
        split: {
            column: percent_of([o[column] for o in outcomes])
            if isinstance(first, bool)
            else mean_of([100 * o[column] for o in outcomes], 0, 100)
            for column, first in outcomes[0].items()
        }
        for split, outcomes in by_split.items()
    }


def _success_rows(scored: Mapping[tuple[str, str], Sequence[Evaluation]], new_splits: Sequence[str]) -> Rows:
    untouched = [split for split in TEST_SPLITS if split not in new_splits]
    groups = {"training goals": _TRAINING_SPLITS, "new goals": new_splits, "untouched": untouched}

    def by_seed(key: tuple[str, str], splits: Sequence[str]) -> list[float]:
        """In percent."""
        return [100 * fmean(its["splits"][split]["success"] for split in splits) for its, _ in scored[key]]

    rows: Rows = {}
    for key in scored:
        rows[_label(*key)] = row = {
            name: mean_of(by_seed(key, splits), 0, 100) for name, splits in groups.items() if splits
        }
        if key != (alone := (key[0], "real")) and alone in scored:
            gap = gap_between(by_seed(key, new_splits), by_seed(alone, new_splits), most=100)
            row["new goals, minus real"] = gap
    return rows


def _label(algorithm: str, source: str) -> str:
    return f"{algorithm.upper()}: real" + ("" if source == "real" else f" + {source}")
