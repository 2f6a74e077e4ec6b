"""Probes for what instances of someone else's environment have in common: a simulator, or their episodes."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from llarp.envs.checked_env import CheckedEnv, Stepped
from llarp.envs.disturbance import is_disturbed
from llarp.envs.generators import reseed_after_fork
from llarp.envs.seeds import stream
from llarp_base.errors import InputError

USE_THE_SEED = "Have its reset call super().reset(seed=seed), and draw the episode from self.np_random."
_STEPS = (32,) * 4 + (4,) * 8
"""Of the opening of each seed."""
SEEDS = range(len(_STEPS))
_STARTS = 32
_ASPECTS: dict[str, Callable[[Stepped], object]] = {
    "seen": lambda step: step.seen.digest(),
    "reward": lambda step: step.reward,
    "ending": lambda step: (step.terminated, step.truncated, step.success),
}

Openings = Mapping[int, Sequence[Stepped]]
"""By seed, an episode's start and first steps."""


class Maker(NamedTuple):
    """What another instance is made from, here or in another process."""

    name: str
    kwargs: Mapping[str, Any] | None

    def instance(self) -> "closing[CheckedEnv]":
        return closing(CheckedEnv(self.name, self.kwargs))


def opening(env: CheckedEnv, seed: int) -> Iterator[Stepped]:
    """The actions follow from the seed."""
    rng = stream(seed, "probe")
    stepped = Stepped(env.reset(seed), 0, False, False, None)
    yield stepped
    for _ in range(_STEPS[seed % len(_STEPS)]):
        stepped = env.step(env.random_action(stepped.seen, rng))
        yield stepped
        if stepped.ended:
            return


def openings(env: CheckedEnv, seeds: Iterable[int] = SEEDS) -> Openings:
    return {seed: list(opening(env, seed)) for seed in seeds}


def agreeing(first: Openings, second: Openings) -> set[str]:
    """The aspects in which `second` repeats `first`."""
    return {
        name
        for name, aspect in _ASPECTS.items()
        if all(list(map(aspect, first[seed])) == list(map(aspect, second[seed])) for seed in second)
    }


def are_independent(maker: Maker, alone: Openings, repeatable: set[str]) -> bool:
    """Whether an instance that takes turns with another plays what it played alone."""
    played: dict[int, list[Stepped]] = {}
    try:
        with maker.instance() as env, maker.instance() as other:
            for seed in SEEDS:
                turns = zip_longest(opening(env, seed), opening(other, seed + 1))
                played[seed] = [step for step, _ in turns if step]
    except Exception:  # One instance alone did not fail.
        return False
    return agreeing(alone, played) >= repeatable


def seem_independent(maker: Maker) -> bool:
    """As `are_independent`, for an environment that does not follow its seed. It may miss a disturbance."""
    try:
        with maker.instance() as env, maker.instance() as other:
            return not is_disturbed(env, lambda seed: list(islice(opening(other, seed), 3)))
    except Exception:  # One instance alone did not fail.
        return False


def starts(maker: Maker, seeds: Iterable[int | None]) -> list[bytes]:
    """What a new instance shows at each reset."""
    with maker.instance() as env:
        return [env.reset(seed).digest() for seed in seeds]


def has_own_list(maker: Maker) -> bool:
    """Whether every new instance plays the same episodes in the same order, whatever the seeds."""
    return _are_one_list([starts(maker, seeds) for seeds in _two_runs_of_seeds()])


def rewinds(maker: Maker, alone: Openings) -> bool:
    """Whether every seed gives the first episode of a list, which goes on only at resets without a seed."""
    if len({steps[0].seen.digest() for steps in alone.values()}) > 1:
        return False
    try:
        return _are_one_list([starts(maker, [seed, *[None] * len(SEEDS)]) for seed in range(3)])
    except Exception:  # It need not take a reset without a seed, since it never gets one.
        return False


def processes_play_one_list(maker: Maker, timeout: float) -> bool:
    """As they do if they inherit a module's generator, or its place in a list."""
    lists = []
    for seeds in _two_runs_of_seeds():
        with _other_process(maker, timeout) as starts_there:
            lists.append(starts_there(seeds))
    return _are_one_list(lists)


def processes_are_independent(maker: Maker, timeout: float) -> bool:
    """They are not if their instances reach one simulator, through a port or a file."""
    with _other_process(maker, timeout) as starts_there, maker.instance() as env:
        alone = openings(env)
        repeatable = agreeing(alone, openings(env, reversed(SEEDS)))
        if "seen" not in repeatable:
            return not is_disturbed(env, lambda seed: starts_there([seed]))
        disturbed = {}
        for seed in SEEDS:
            steps = opening(env, seed)
            start = next(steps)
            starts_there([seed + 1])
            disturbed[seed] = [start, *steps]
    return agreeing(alone, disturbed) >= repeatable


def list_length(env: CheckedEnv, played: Sequence[bytes]) -> int | None:
    """After how many episodes `env` began again, if it did within the starts that it has just `played`."""
    longer = list(played)
    # A few more tell a repeat from a coincidence. A list that has run out may fail in any way.
    with suppress(Exception):
        longer += [env.reset(seed).digest() for seed in range(_STARTS)]
    for length in range(2, min(len(played), len(longer) - _STARTS + 1)):
        if longer[length] == longer[0] and _are_one_list([longer[length:], longer[:-length]]):
            return length
    return None


def _two_runs_of_seeds() -> tuple[range, range]:
    return range(_STARTS), range(_STARTS, 2 * _STARTS)


def _are_one_list(lists: Sequence[Sequence[bytes]]) -> bool:
    first, *others = lists
    return all(other == first for other in others) and len(set(first)) > 1


@contextmanager
def _other_process(maker: Maker, timeout: float) -> Iterator[Callable[[Sequence[int]], list[bytes]]]:
    """Gives `starts` in a process that is forked as a worker is."""
    with multiprocessing.get_context("fork").Pool(1, reseed_after_fork) as pool:
        try:
            yield lambda seeds: pool.apply_async(starts, (maker, seeds)).get(timeout)
        except multiprocessing.TimeoutError:
            raise InputError(
                f"{maker.name} gave no answer for {timeout:g} s in a forked process. Run it in one process."
            ) from None
