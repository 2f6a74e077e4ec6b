"""A Minari dataset on the disk, read one episode at a time. See docs/training.md."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llarp.envs.actions import Actions
from llarp.envs.game import is_won
from llarp.envs.infos import SUCCESS
from llarp.envs.normalisers import Moments, as_json, of_observations, of_task, taken_over
from llarp.envs.observations import MASK, Seen, Sorter
from llarp.envs.protocol import Action, Env, interface_of
from llarp.envs.translation import Translation
from llarp.storage import upgrade
from llarp_base.errors import InputError
from llarp_base.storage import user_path

OURS = "llarp"
"""The key of the metadata that `llarp record` adds."""
FORMAT_VERSION = 1
_METADATA = "metadata.json"
_OF_EPISODES = "[!.]*.hdf5", "[0-9]*/[!.]*.arrow", "[0-9]*/[!.]*.parquet", f"[0-9]*/{_METADATA}"


class Demonstration(NamedTuple):
    seen: list[Seen]
    """One more than there are steps."""
    actions: list[Action]
    rewards: list[float]
    valid: list[bool]
    is_terminated: bool
    success: bool


def import_minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError as error:
        raise InputError("demonstrations need Minari. Run: pip install 'minari[hdf5]'") from error
    return minari


def digest_of(data: Path) -> str:
    """Of the episodes alone. Minari's commands may change the metadata, and a file manager adds files."""
    digest = hashlib.sha256()
    for path in sorted(chain.from_iterable(map(data.glob, _OF_EPISODES))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


class Dataset:
    def __init__(self, name: str) -> None:
        """`name` is its folder, or its id among Minari's local datasets."""
        minari = import_minari()
        self.name = name
        folders = [user_path(name) / "data", user_path(name)]
        if not user_path(name).exists():
            folders.append(minari.storage.get_dataset_path() / name / "data")
        data = next((folder for folder in folders if (folder / _METADATA).is_file()), None)
        if data is None:
            raise InputError(
                f"{name} is no Minari dataset: it has no data/{_METADATA}. `llarp record` writes one."
            )

        with self._reading():
            metadata = json.loads((data / _METADATA).read_bytes())
            # Without them, Minari would run the environment that the file names.
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise ValueError("its metadata lacks the spaces")
            self._ours: dict[str, Any] = dict(metadata.get(OURS, {}))
            if self._ours.get("format_version", 0) > FORMAT_VERSION:
                raise InputError(f"{name} was recorded by a later release. Upgrade llarp.")
            self.digest = digest_of(data)
            if self._ours.get("digest", self.digest) != self.digest:
                raise ValueError("its episodes are not those that were recorded")
            self._episodes = minari.MinariDataset(data)
            self.count = int(self._episodes.total_episodes)
            if not self.count:
                raise ValueError("it has no episodes")
            self._agent = str(metadata.get("algorithm_name") or "an unnamed agent")
            self._actions = Actions(self._episodes.action_space, name)
            self._first = _at(self._episodes[0].observations, 0)
            self.statistics: dict[str, Any] = dict(self._ours.get("statistics", {}))
            """Those that the environment's normalisers had throughout."""

    def about(self) -> dict[str, Any]:
        """For a policy's history. `privileged` is None if the dataset does not say."""
        return {
            "agent": self._agent,
            "privileged": self._ours.get("privileged"),
            "episodes": self.count,
            "digest": self.digest,
            "sources": list(map(upgrade.episodes_source, self._ours.get("sources", ()))),
            "families": list(self._ours.get("families", ())),
            "evaluation_splits": list(self._ours.get("evaluation_splits", ())),
        }

    def fit_to(self, env: Env) -> None:
        """From now on its observations are read as those of `env` are. It is refused if they cannot be."""
        self._sorter = self._sorter_for(env)
        wanted = interface_of(env)
        found = Translation(self.name, self._sorter, self._actions, []).interface
        skills = [list(skill) for skill in env.metadata["skills"]]
        has_other_kind = found.of_actions != wanted.of_actions
        if has_other_kind or self._actions.count != len(skills) or self._ours.get("skills", skills) != skills:
            raise InputError(
                f"the demonstrations in {self.name} have other actions than this environment: "
                f"{self._actions.space}{', under other names' * (self._actions.count == len(skills) > 1)}."
            )
        if found != wanted:
            raise InputError(
                f"the demonstrations in {self.name} observe something else than this environment: {found}, "
                f"and not {wanted}."
            )
        if any(map(of_observations, env.metadata.get("statistics", {}).values())) and not self.statistics:
            raise InputError(
                f"this environment normalises its observations, and {self.name} does not say under which "
                "statistics its own were made. Record it with `llarp record`, or take the wrapper off."
            )

    def has_scale_of(self, by_task: Mapping[str, Moments]) -> bool:
        """Whether its observations are normalised as a policy with these statistics knows them."""
        recorded = {split: of_observations(its) for split, its in self.statistics.items()}
        return all(
            as_json(taken_over(its, of_task(by_task, split))) == its for split, its in recorded.items()
        )

    def _sorter_for(self, env: Env) -> Sorter:
        """A recording of ours is sorted already. Anyone else's goes through the environment's own sorter."""
        sorters: list[Sorter] = [its.sorter for its in env.metadata.get("translation", {}).values()]
        if self._ours or not sorters:
            with self._reading():
                return Sorter.of(self.name, self._first, self._episodes.observation_space)
        causes = []
        for sorter in sorters:
            try:
                sorter.adopted(self._first)
            except ValueError as error:
                causes.append(str(error))
            else:
                return sorter
        raise InputError(f"the demonstrations in {self.name} observe something else: {'; '.join(causes)}.")

    def __getitem__(self, number: int) -> Demonstration:
        with self._reading(f" in episode {number}"):
            episode = self._episodes[number]
            steps = len(episode.rewards)
            infos = episode.infos or {}
            if len(infos.get(MASK, ())) != steps + 1:
                infos.pop(MASK, None)  # Without the start's, it would be a step late.
            seen = [self._seen(_at(episode.observations, step), infos, step) for step in range(steps + 1)]
            actions = [
                self._actions.of_env(episode.actions[step], seen[step].offered) for step in range(steps)
            ]
            rewards = np.asarray(episode.rewards, float)
            if not steps or not np.isfinite(rewards).all():
                raise ValueError("it has no steps, or a reward that is not finite")
            is_terminated = bool(episode.terminations[-1])
            said = next((infos[key] for key in SUCCESS if key in infos), None)
            # Ours always say. Anyone else's has one reward, which stands for the task's own.
            success = is_won(is_terminated, rewards[-1]) if said is None else np.any(said)
            valid = np.asarray(infos.get("valid", [True] * steps), bool)[-steps:]
        # No policy could imitate a step that the mask forbade.
        kept = [n for n, action in enumerate(actions) if seen[n].allows(action)]
        if not kept:
            raise InputError(f"in episode {number} of {self.name}, every action is forbidden by its mask.")
        return Demonstration(
            [*(seen[n] for n in kept), seen[-1]],
            [actions[n] for n in kept],
            rewards[kept].tolist(),
            valid[kept].tolist(),
            is_terminated,
            bool(success),
        )

    def _seen(self, observation: Any, infos: Mapping[str, Any], step: int) -> Seen:
        seen = self._sorter.seen(self._sorter.adopted(observation))
        parts = observation if isinstance(observation, Mapping) else {}
        given = parts.get(MASK, infos[MASK][step] if MASK in infos else None)
        mask = None if given is None else np.asarray(given, bool)
        return seen._replace(
            holding=bool(parts.get("holding", 0)),
            allowed=mask if mask is not None and mask.any() else None,
            offered=tuple(json.loads(infos["offered"][step])) if self._actions.interface.offers_texts else (),
        )

    @contextmanager
    def _reading(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Minari, HDF5 and the image decoders share no base class.
            raise InputError(f"the dataset {self.name} is damaged{where}: {error!s:.300}.") from error


def _at(column: Any, step: int) -> Any:
    """Minari keeps an episode's observations part by part."""
    if isinstance(column, Mapping):
        return {key: _at(part, step) for key, part in column.items()}
    return tuple(_at(part, step) for part in column) if isinstance(column, tuple) else column[step]
