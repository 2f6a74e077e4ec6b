"""Examines someone else's environment before it is played. See docs/environments.md."""

import contextlib
import re
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from llarp.envs import infos, seed_check
from llarp.envs.checked_env import INTERFACE, CheckedEnv
from llarp.envs.making import with_traceback
from llarp.envs.naming import check_names
from llarp.envs.normalisers import Moments, Statistics
from llarp.envs.observations import NO_TEXT
from llarp.envs.seeds import stream
from llarp.envs.translation import Translation
from llarp_base.errors import InputError, RunError

MOST_STEPS = 10_000
"""Of an episode, unless the environment declares more."""
_STEPS_FOR_MOMENTS = 1000
_OLDER = re.compile(r"values to unpack|cannot unpack|unexpected keyword argument '(seed|options)'")


class Findings(NamedTuple):
    """The defaults are those of a sound environment."""

    follows_seed: bool = True
    """In one instance alone."""
    shares_simulator: bool = False
    """It no longer does once another instance plays in the same process."""
    has_seeded_starts: bool = True
    """Its episodes begin as their seeds say, even if they do not go on so."""
    rewinds: bool = False
    """See the function of this name in `seed_check`."""
    traces: Sequence[seed_check.Trace] = ()
    takes_wide_seeds: bool = True
    """Those of 32 unsigned bits."""
    notes: tuple[str, ...] = ()
    """What a user would not expect of how it is played."""
    translation: Translation | None = None
    measure: str = "auto"
    """What the user has declared. With `auto` a task has a success if it reports one, and else a return."""
    reports_success: bool = False
    """So far. One that reports it only when it is won may still begin to."""
    numbers: tuple[str, ...] = ()
    """The keys under which its steps' `info` has had a number."""
    renders: bool = False
    """It declares the render mode `rgb_array`."""
    moments: Moments | None = None
    """What its normalisers start from, unless a policy brings its own."""
    by_task: tuple["Findings", ...] = ()
    """If these are of several environments together."""

    @property
    def has_success(self) -> bool:
        return self.measure == "success" or (self.measure == "auto" and self.reports_success)

    @property
    def needs_isolating(self) -> bool:
        return self.shares_simulator or not self.follows_seed

    def rows_to_evaluate(self, wanted: int) -> int:
        return 1 if self.needs_isolating else wanted


def examine(name: str, kwargs: Mapping[str, Any] | None = None) -> Findings:
    """Plays a few episodes at random, in instances of its own. A breach of contract is an `InputError`."""
    maker = seed_check.Maker(name, kwargs)
    with blaming(name):
        with maker.instance() as env:
            found = _of_one_instance(env, kwargs or {})
        if not (found.follows_seed and seed_check.repeats_beside_another(maker, found.traces)):
            found = _with_the_cause(found, maker)
        has_one_start = len({trace[0] for trace in found.traces}) == 1
        rewinds = has_one_start and seed_check.rewinds(maker)
    return found._replace(rewinds=rewinds, notes=tuple(f"{name} {note}." for note in found.notes))


def together(each: Sequence[Findings]) -> Findings:
    """Of several environments: what any of them needs."""
    if len(each) == 1:
        return each[0]
    return Findings(
        follows_seed=all(one.follows_seed for one in each),
        shares_simulator=any(one.shares_simulator for one in each),
        takes_wide_seeds=all(one.takes_wide_seeds for one in each),
        notes=tuple(note for one in each for note in one.notes),
        reports_success=all(one.reports_success for one in each),
        numbers=tuple(sorted({key for one in each for key in one.numbers})),
        renders=all(one.renders for one in each),
        by_task=tuple(each),
    )


def _of_one_instance(env: CheckedEnv, kwargs: Mapping[str, Any]) -> Findings:
    traces: list[seed_check.Trace] = [[] for _ in seed_check.SEEDS]
    passed_on = defaultdict(list)
    numbers: set[str] = set()
    for seed, trace in enumerate(traces):
        for stepped in seed_check.opening(env, seed):
            given, got = env.game.received[0], env.game.received[env.names.depth]
            if trace and env.actions.interface.has_skills and isinstance(got, int | np.integer):
                passed_on[given].append(int(got))
            trace += seed_check.trace_of([stepped])
            numbers.update(infos.numbers_in(stepped.info))
            if len(trace) == 1 or not stepped.ended:
                limit = env.limits.lowest(env.game.steps)
    check_names(env.name, passed_on)
    return Findings(
        follows_seed=not (env.env.spec and env.env.spec.nondeterministic),
        traces=traces,
        notes=tuple(_notes(env, limit, kwargs)),
        translation=env.translation,
        reports_success=env.reports_success,
        numbers=tuple(sorted(numbers)),
        renders="rgb_array" in env.env.metadata.get("render_modes", ()),
        moments=_first_moments(env),
        takes_wide_seeds=_takes_wide_seeds(env),
    )


def _with_the_cause(found: Findings, maker: seed_check.Maker) -> Findings:
    """Of an environment that has not repeated its episodes, or declares that it does not."""
    if found.follows_seed and seed_check.shares_a_simulator(maker, found.traces):
        note = "has instances that disturb each other. Training gives each a process, and evaluations use one"
        return found._replace(shares_simulator=True, notes=(*found.notes, note))
    note = (
        "does not follow its seed exactly. Evaluations may differ and cannot be replayed, and resuming is "
        "not exact. Training gives each instance a process, unless ppo.env_workers says otherwise. Make sure "
        "that they do not reach one simulator through a port or a file"
    )
    starts = maker.starts(seed_check.SEEDS[::-1])[::-1]
    has_seeded_starts = starts == [trace[0][0] for trace in found.traces]
    return found._replace(follows_seed=False, has_seeded_starts=has_seeded_starts, notes=(*found.notes, note))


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
        env.reset((1 << 32) - 1)
    except Exception:  # A simulator may refuse a seed in any way.
        return False
    return True


def _notes(env: CheckedEnv, limit: int | None, kwargs: Mapping[str, Any]) -> Iterator[str]:
    if env.translation and not env.translation.sorter.goal:
        yield f"has no text that states a goal, so the instruction is always {NO_TEXT!r}"
    if env.gives_shares:
        yield "gives a fraction as its success. Only 1 counts as one"
    asked = kwargs.get("max_episode_steps")
    if limit is None:
        yield f"declares no step limit that applies, so episodes are cut at {MOST_STEPS:,} steps"
    elif isinstance(asked, int) and asked > limit:
        yield (
            f"has a limit of its own, such as max_steps, which ends an episode after {limit:,} steps. "
            "env_kwargs.max_episode_steps cannot raise that"
        )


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
        raise InputError(f"{name} fails: {with_traceback(error)}") from error
