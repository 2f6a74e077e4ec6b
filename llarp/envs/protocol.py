"""The environment as the learner sees it: a Gymnasium `VectorEnv` that can be saved."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from llarp.common.interface import Interface, numbered

USUAL_STEPS = 1000
"""What efficiency is measured against if an environment declares no limit."""
Array = NDArray[Any]
Observation = dict[str, Any]
"""By row: a uint8 `image`, an `instruction`, and `holding`, which is 0 where it has no meaning.

There may be an `action_mask`, which is true for the skills that can be chosen. Where the `Interface` has
them, there are also `more_images`, the step's `text`, a `vector`, and the texts `offered` as actions.
"""
Action = int | list[float]
"""The number of a skill or of an offered text, or else an action's parts or numbers."""
Info = dict[str, Any]
"""By row: `success`, `valid` (of the last skill), `family` and `episode_number`. No policy sees it.

`success` is None for a task that has none, and is scored by its return.
`own_reward`, if it is there, is the task's reward before any wrapper changed it.
`success_step`, if it is there, is the step at which success first came. An episode may go on after that.
`last_info`, if it is there, is the environment's own at an episode's end, as JSON values.
`in_its_place`, if it is there, is the skill that was played for a forbidden one, or else -1.
`frame_since` is an earlier step of the episode that had the same frame, or else this one. It saves encoding.
`frame_checksum`, if it is there, is of the frame before it was resized.
An episode's own `max_episode_steps`, if there is one, outranks the metadata's.
"""


ONE_SKILL = [("act", "")]
"""The `skills` of an environment that has no list of them."""


def interface_of(env: "Env") -> Interface:
    interface: Interface = env.metadata.get("interface", Interface())
    return interface


def has_success(env: "Env") -> bool:
    """Whether all of its tasks are known to have one. Otherwise it is scored by its return."""
    return bool(env.metadata.get("has_success", True))


class Env(Protocol):
    """A row that has ended restarts on its next step, which ignores its skill, or else at `restart`.

    It may have `look_ahead`, as the benchmark does, and say that it `works_elsewhere`, in other processes.
    """

    @property
    def num_envs(self) -> int: ...

    @property
    def metadata(self) -> dict[str, Any]:
        """Has `skills`, a (verb, argument) for each action, `max_episode_steps`, and maybe an `interface`.

        With `overtime_until`, an episode may go on past its limit, up to that step. Someone else's
        environment has a `translation` for each task.
        """

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        """With the option `group_size`, so many neighbouring rows start the very same episode."""

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]: ...

    def restart(self) -> Observation:
        """Start the next episode in each row that has ended."""

    def snapshot(self) -> dict[str, Any]:
        """The whole state, as JSON values."""

    def restore(self, snapshot: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Curriculum(Protocol):
    """An environment that changes as training goes on."""

    def set_progress(self, share: float) -> None:
        """Called before each rollout, with the share of `run.total_steps` that is done."""


@runtime_checkable
class Normalising(Protocol):
    """An environment whose wrappers may keep running statistics. They are JSON values, by task."""

    def statistics(self) -> dict[str, Any]: ...

    def use_statistics(self, by_task: Mapping[str, Any]) -> None:
        """In training they run on from there, and in evaluation they stay."""

    def hold_statistics(self, by_task: Mapping[str, Any]) -> None:
        """They stay for good."""


@runtime_checkable
class Expert(Protocol):
    """An environment that can demonstrate its own tasks."""

    def expert_skills(self, rows: Sequence[int]) -> Sequence[Action]:
        """Privileged: the best next skill in each of `rows`."""


def are_named(skills: Sequence[tuple[str, str]], interface: Interface) -> bool:
    return interface.offers_texts or (interface.has_skills and list(skills) != numbered(len(skills)))
