"""Writes the episodes that are played in a vector environment as a Minari dataset, each as it ends."""

import json
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from llarp.demonstrations.dataset import FORMAT_VERSION, OURS, digest_of, import_minari
from llarp.envs.actions import Actions
from llarp.envs.observations import MASK
from llarp.envs.protocol import Array, Info, Observation, interface_of

_TEXT = spaces.Text(1_000_000, min_length=0, charset=string.printable)


class Recorder:
    """Stands in for `env`, and keeps the episodes in flight by their number."""

    def __init__(self, env: Any, data: Path, image_size: int, jpeg: bool) -> None:
        self._minari = import_minari()
        self._env = env
        self._interface = interface_of(env)
        self._actions = Actions(env.single_action_space, "the environment")
        self._steps: dict[int, list[dict[str, Any]]] = {}
        self._kept = 0
        names = ["image", *(f"image_{n:02}" for n in range(2, self._interface.cameras + 1))]
        self._cameras = dict(zip(names, _frame_sizes(env, image_size), strict=False))
        """The height and width of each."""
        self._space = self._observation_space()
        self._storage = self._minari.dataset.minari_storage.MinariStorage.new(
            data.absolute(), self._space, self._actions.space, jpeg_encoding=jpeg
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        observation, info = self._env.reset(seed=seed, options=options)
        for row in range(self._env.num_envs):
            self._note(row, observation, info, {})
        return observation, info

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        observation, rewards, terminated, truncated, info = self._env.step(actions)
        for row in range(self._env.num_envs):
            outcome = {"action": actions[row].tolist(), "reward": rewards[row], "terminated": terminated[row]}
            if "in_its_place" in info and info["in_its_place"][row] >= 0:
                outcome["action"] = int(info["in_its_place"][row])
            self._note(row, observation, info, outcome)
        # Rows that idle past the last episode are never asked for.
        for number in self._steps.keys() - set(info["episode_number"].tolist()):
            del self._steps[number]
        return observation, rewards, terminated, truncated, info

    def keep(self, number: int, seed: int) -> int:
        """Write an episode that has just ended. Returns its steps."""
        steps = self._steps[number]
        later = steps[1:]
        if not later:
            return 0
        actions = [
            self._actions.for_env(now["action"], then["offered"])
            for then, now in zip(steps, later, strict=False)
        ]
        is_terminated = bool(later[-1]["terminated"])
        infos = {key: np.array([step[key] for step in steps]) for key in ("valid", "success")}
        offered = {"offered": [json.dumps(step["offered"]) for step in steps]}
        episode = self._minari.data_collector.EpisodeBuffer(
            id=self._kept,
            seed=seed if seed < 1 << 63 else None,
            observations={key: [step[key] for step in steps] for key in self._space},
            actions=actions,
            rewards=[float(step["reward"]) for step in later],
            terminations=[False] * (len(later) - 1) + [is_terminated],
            truncations=[False] * (len(later) - 1) + [not is_terminated],
            infos=infos | (offered if self._interface.offers_texts else {}),
        )
        self._storage.update_episodes([episode])
        self._kept += 1
        return len(later)

    def finish(self, name: str, agent: str, about: Mapping[str, Any]) -> None:
        dataset_id = re.sub(r"[^\w-]", "_", name)
        ours = {"format_version": FORMAT_VERSION, "skills": self._env.metadata["skills"], **about}
        if self._env.metadata.get("statistics"):
            ours["statistics"] = self._env.statistics()
        self._storage.update_metadata(
            {
                "dataset_id": dataset_id if re.search(r"-v\d+$", dataset_id) else f"{dataset_id}-v0",
                "minari_version": self._minari.__version__,
                "algorithm_name": agent,
                OURS: ours | {"digest": digest_of(self._storage.data_path)},
            }
        )

    def _observation_space(self) -> spaces.Dict:
        interface = self._interface
        parts: dict[str, spaces.Space[Any]] = {"instruction": _TEXT, "holding": spaces.Discrete(2)}
        parts |= {key: spaces.Box(0, 255, (*size, 3), np.uint8) for key, size in self._cameras.items()}
        if interface.has_skills:
            parts[MASK] = spaces.Box(0, 1, (self._actions.count,), np.int8)
        if interface.has_text:
            parts["text"] = _TEXT
        if interface.vector:
            parts["vector"] = spaces.Box(-np.inf, np.inf, (interface.vector,), np.float32)
        return spaces.Dict(parts)

    def _note(self, row: int, observation: Observation, info: Info, outcome: dict[str, Any]) -> None:
        seen = {key: column[row] for key, column in observation.items()}
        frames = self._env.frames(row) if "translation" in self._env.metadata else [seen["image"]]
        seen.pop("more_images", None)
        for (key, (height, width)), frame in zip(self._cameras.items(), frames, strict=False):
            seen[key] = np.array(Image.fromarray(frame).resize((width, height)))
        seen[MASK] = np.asarray(seen.get(MASK, np.ones(self._actions.count)), np.int8)
        seen.setdefault("offered", ())
        # HDF5 cannot store a null character.
        seen |= {key: text.replace("\0", "\ufffd") for key, text in seen.items() if isinstance(text, str)}
        told = {
            "valid": bool(info["valid"][row]),
            "success": bool(info["success"][row]),
        }
        self._steps.setdefault(int(info["episode_number"][row]), []).append(seen | told | outcome)


def _frame_sizes(env: Any, image_size: int) -> list[tuple[int, ...]]:
    """The environment's own, so that a frame is resized once on its way to a policy, as it is in play."""
    sorters = [translation.sorter for translation in env.metadata.get("translation", {}).values()]
    by_task = [[sorter.parts[key].shape[:2] for key in sorter.images] for sorter in sorters]
    if by_task and all(sizes == by_task[0] for sizes in by_task):
        return by_task[0]
    return [(image_size, image_size)] * interface_of(env).cameras
