"""Examines someone else's environment before it is played. See docs/environments.md."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from llarp.common.interface import Interface
from llarp.envs import sharing
from llarp.envs.checked_env import INTERFACE, CheckedEnv
from llarp.envs.limits import Limits, measure
from llarp.envs.naming import check_names
from llarp.envs.normalisers import Moments, Statistics
from llarp.envs.observations import NO_TEXT, Sorter
from llarp.envs.seeds import stream
from llarp.envs.taps import tapped_steps
from llarp_base.errors import InputError, RunError

MOST_STEPS = 10_000
"""Of an episode, unless the environment declares more."""
_STEPS_FOR_MOMENTS = 1000
_OLDER = re.compile(r"values to unpack|cannot unpack|unexpected keyword argument '(seed|options)'")


class Findings(NamedTuple):
    """The defaults are those of a sound environment."""

    follows_seed: bool = True
    takes_wide_seeds: bool = True
    """Those of 32 unsigned bits."""
    notes: tuple[str, ...] = ()
    """What a user would not expect of how it is played."""
    limits: Limits = Limits()
    shares_simulator: bool = False
    """Instances in one process disturb each other. If it does not follow its seed, see `probed_further`."""
    has_own_list: bool = False
    rewinds: bool = False
    """See the functions of these names in `sharing`."""
    interface: Interface | None = None
    sorter: Sorter | None = None
    measure: str = "auto"
    """What the user has declared. With `auto` a task has a success if it reports one, and else a return."""
    reports_success: bool = False
    """So far. One that reports it only when it is won may still begin to."""
    moments: Moments | None = None
    """What its normalisers start from, unless a policy brings its own."""
    by_task: tuple["Findings", ...] = ()
    """If these are of several environments together."""

    @property
    def has_success(self) -> bool:
        return self.measure == "success" or (self.measure == "auto" and self.reports_success)

    def rows_to_evaluate(self, wanted: int) -> int:
        """Instances play side by side only if they are known to be independent."""
        return wanted if self.follows_seed and not self.shares_simulator else 1


def examine(name: str, kwargs: Mapping[str, Any] | None = None) -> Findings:
    """Plays at random, in instances of its own. A breach of the contract is an `InputError`."""
    maker = sharing.Maker(name, kwargs)
    with blaming(name):
        with maker.instance() as env:
            first = sharing.openings(env)
            taps = tapped_steps(env)
            check_names(env, taps)
            limits = measure(env, taps)
            interface = env.interface
            sorter = env.sorter
            reports_success = env.reports_success
            notes = _notes_on_steps(env) + _notes_on_limits(env, limits, kwargs or {})
        with maker.instance() as env:
            # In the same order, a short list of episodes would seem to follow the seeds.
            repeatable = sharing.agreeing(first, sharing.openings(env, reversed(sharing.SEEDS)))
            moments = _first_moments(env)
            takes_wide_seeds = _takes_wide_seeds(env)
        follows_seed = "seen" in repeatable
        shares_simulator = follows_seed and not sharing.are_independent(maker, first, repeatable)
        has_own_list = not follows_seed and sharing.has_own_list(maker)
        rewinds = follows_seed and sharing.rewinds(maker, first)
    if not follows_seed:
        notes.append(
            "does not follow its seed. Evaluations play in one instance, may differ and have no frames, and "
            "resuming is not exact"
        )
    if shares_simulator:
        notes.append("has instances that disturb each other, so evaluations play in one")
    return Findings(
        follows_seed=follows_seed,
        takes_wide_seeds=takes_wide_seeds,
        notes=tuple(f"{name} {note}." for note in notes),
        limits=limits,
        shares_simulator=shares_simulator,
        has_own_list=has_own_list,
        rewinds=rewinds,
        interface=interface,
        sorter=sorter,
        reports_success=reports_success,
        moments=moments,
    )


def together(each: Sequence[Findings]) -> Findings:
    """Of several environments: what any of them needs."""
    if len(each) == 1:
        return each[0]
    return Findings(
        follows_seed=all(one.follows_seed for one in each),
        takes_wide_seeds=all(one.takes_wide_seeds for one in each),
        notes=tuple(note for one in each for note in one.notes),
        shares_simulator=any(one.shares_simulator for one in each),
        reports_success=all(one.reports_success for one in each),
        by_task=tuple(each),
    )


def probed_further(maker: sharing.Maker, findings: Findings) -> Findings:
    """Without a seed to follow, finding a shared simulator takes long, and one instance need not know."""
    if findings.follows_seed or findings.has_own_list:
        return findings
    if not sharing.seem_independent(maker):
        return findings._replace(shares_simulator=True)
    note = (
        f"{maker.name} shows no sign that its instances share a simulator, but without a seed to follow that "
        "is not certain. If they do, give each a process with ppo.env_workers."
    )
    return findings._replace(notes=(*findings.notes, note))


def _first_moments(env: CheckedEnv) -> Moments:
    """Those of random play, unless the normalisers have been made with some."""
    env.statistics = Statistics(env.normalisers.as_made, is_running=True)
    # One that is made at the first reset has seen that observation.
    if any(np.max(its["count"]) < 2 for its in env.statistics.moments.values()):
        rng = stream(0, "moments")
        seen = env.reset(0)
        for number in range(1, _STEPS_FOR_MOMENTS):
            stepped = env.step(env.random_action(seen, rng))
            seen = env.reset(number) if stepped.ended else stepped.seen
    return env.statistics.moments


def _takes_wide_seeds(env: CheckedEnv) -> bool:
    try:
        sharing.openings(env, [(1 << 32) - 1])
    except Exception:  # A simulator may refuse a seed in any way.
        return False
    return True


def _notes_on_steps(env: CheckedEnv) -> list[str]:
    notes = []
    if env.sorter and not env.sorter.goal:
        notes.append(f"has no text that states a goal, so the instruction is always {NO_TEXT!r}")
    if env.gives_shares:
        notes.append("gives a fraction as its success. Only 1 counts as one")
    return notes


def _notes_on_limits(env: CheckedEnv, limits: Limits, kwargs: Mapping[str, Any]) -> list[str]:
    notes = [
        f"goes on past its {place.name}, so that is not taken for a limit" for place in sorted(limits.void)
    ]
    limit = limits.of(env)
    asked = kwargs.get("max_episode_steps")
    if limit is None:
        notes.append(f"declares no step limit that applies, so episodes are cut at {MOST_STEPS:,} steps")
    elif limits.observed:
        notes.append(f"truncates random play after {limit:,} steps, so that is taken for its limit")
    elif isinstance(asked, int) and asked > limit:
        notes.append(
            f"has a limit of its own, such as max_steps, which ends an episode after {limit:,} steps. "
            "env_kwargs.max_episode_steps cannot raise that"
        )
    return notes


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:  # Someone else's code can fail in any way.
        place = traceback.extract_tb(error.__traceback__)[-1]
        # Gymnasium's wrappers stumble over an older environment before its results get here.
        if _OLDER.search(str(error)) and re.search(r"[/\\](gymnasium|llarp)[/\\]", place.filename):
            raise InputError(f"{name} has an older interface ({error}). {INTERFACE}") from error
        raise InputError(
            f"{name} fails in {place.name} ({place.filename}, line {place.lineno}): {error!r:.300}"
        ) from error
