"""Brings what earlier releases stored into today's form, as it is read. The files stay as they are.

Policies of the first two releases have version 1, and today's have 2. Checkpoints have 1 to 4, and today 5.
Settings only gain keys. A stored file gets, for each that it lacks, the value that held when it was written.
"""

import dataclasses
import io
import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from llarp.common.interface import Interface, names_of, numbered
from llarp.common.keywords import WITHHELD, shareable
from llarp.config import schema
from llarp.config.settings import TrainSettings
from llarp.config.words import Flat, dotted, is_whole, overlaid, read_yaml
from llarp_base import storage
from llarp_base.errors import InputError
from llarp_base.textfiles import Entry

if TYPE_CHECKING:
    from torch import Tensor

_Value = TypeVar("_Value")
Skills = Sequence[tuple[str, str]]

VALUES_BEFORE: Flat = json.loads(Path(__file__).with_name("values_before.json").read_bytes())
"""For each setting of training that came after the first release, the value that was implied before it."""
KEPT_ON_RESUMING = (
    "policy.preprocessing",
    "policy.int8_prefill",
    "policy.int8_steps",
    "policy.tied.most_sightings",
    "policy.normalise_vector",
    "policy.gaussian.first_deviation",
    "ppo.normalise_returns",
)
"""Their defaults differ between releases, so a run keeps its own unless others are given."""
_OFF = VALUES_BEFORE | {"policy.reader": None}


class _HasSkills(Protocol):
    @property
    def metadata(self) -> dict[str, Any]: ...


def run_settings(stored: Mapping[str, object]) -> Flat:
    """A whole config.yaml's or a checkpoint's, by dotted key."""
    settings = overlaid(VALUES_BEFORE, stored)
    word = {key: _as_word(value) for key, value in settings.items()}
    if word.get("policy.adapter") == "auto":
        # Today's files have what that came to. It was no adapter at all beside validity.
        by_itself = "none" if word["policy.validity"] == "true" else "mlp"
        by_tokens = by_itself if word.get("policy.tokens_per_frame", "1") == "1" else "resampler"
        settings["policy.adapter"] = "own" if word.get("policy.vision") == "own" else by_tokens
    # A part that this installation lacks does no harm where it is off.
    known = schema.roles(TrainSettings)
    return {
        key: value
        for key, value in settings.items()
        if key in known or not key.startswith("policy.") or word[key] != _as_word(_OFF.get(key, ...))
    }


def policy_settings(stored: Mapping[str, object], idle: Sequence[str] = ()) -> Flat:
    """By dotted key, without `policy.`. `idle` is what `idle_parts` gives."""
    given = dotted(stored, "policy.")
    settings = run_settings(given | {key: False for key in idle if key in given})
    return {key.removeprefix("policy."): x for key, x in settings.items() if key.startswith("policy.")}


def idle_parts(skills: Skills, interface: Interface) -> list[str]:
    """Up to the third release, these were turned off in such an environment, and still saved as on."""
    idle = [] if names_of(skills) else ["replies"]
    idle += [] if interface.has_skills else ["history", "whereabouts", "validity", "relevance"]
    idle += [] if interface.cameras else ["validity", "relevance", "trust", "background"]
    return [f"policy.{name}" for name in idle]


def kept_on_resuming(of_policy: Mapping[str, object], history: Sequence[Mapping[str, Any]]) -> Flat:
    """From the policy in a run's folder."""
    stages = history[-1].get("settings", ()) if history else ()
    so_far = overlaid(VALUES_BEFORE, *stages, dotted(of_policy, "policy."))
    return {key: so_far[key] for key in KEPT_ON_RESUMING}


def narrowed(interface: Interface) -> Interface:
    """What the first two releases showed a policy of its environment: one image, and no vector."""
    return dataclasses.replace(interface, cameras=min(interface.cameras, 1), vector=0)


def _as_word(value: object) -> str:
    """Alike for a value and for its entry in a YAML file."""
    return str(value.value if isinstance(value, Entry) else value).lower()


def policy_weights(weights: Mapping[str, _Value], config: Mapping[str, Any]) -> dict[str, _Value]:
    if config["format_version"] > 1:
        return dict(weights)
    return {_renamed(name, config["settings"]): weight for name, weight in weights.items()}


def has_skills(saved: Skills, env: _HasSkills) -> bool:
    """The first release saved the skills that a Gymnasium environment declares as `action 0` and so on."""
    offered = env.metadata["skills"]
    was_numbered = list(saved) == numbered(len(offered))
    return list(saved) == offered or (was_numbered and getattr(env, "declares_skills", False))


def checkpoint(state: dict[str, Any], tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Changes `state` in place, and returns the tensors."""
    if state["format_version"] < 2:
        tensors = _checkpoint_to_2(state, tensors)
    if state["format_version"] < 3:
        tensors = _checkpoint_to_3(state, tensors)
    if state["format_version"] < 4:
        tensors = _checkpoint_to_4(tensors)
        _add_later_keys(state)
    if state["format_version"] < 5:
        tensors = _checkpoint_to_5(state, tensors)
    return tensors


def _renamed(weight: str, settings: Mapping[str, Any]) -> str:
    """Version 1's adapter also held the features' embeddings, and the features lay among the extensions."""
    prefixes = {
        "adapter.own_state.": "step_embeddings.own_state.",
        "adapter.history.": "step_embeddings.history.",
        "adapter.relevance.": "step_embeddings.relevance.",
        "adapter.resampler.": "adapter.",
        "adapter.frame.": "step_embeddings.validity.mlp." if settings.get("validity") else "adapter.mlp.",
    }
    for setting, name in (("history", "past"), ("validity", "validity"), ("relevance", "relevance")):
        # Without the setting, the name was free for a user's extension.
        if settings.get(setting):
            prefixes[f"{name}."] = f"step_features.{setting}."
    for old, new in prefixes.items():
        if weight.startswith(old):
            return new + weight.removeprefix(old)
    return weight


def _checkpoint_to_2(state: dict[str, Any], tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Version 1 kept an episode's steps in its state, and not the guided agent's memory of them."""
    import torch  # Slow to import.

    has_affordances = "inherited" in tensors
    is_guided = "weights/head.from_memory.weight" in tensors
    new = {key: tensor for key, tensor in tensors.items() if key.startswith(("weights/", "optimiser/"))}
    for rank, its_state in enumerate(state["ranks"]):
        if has_affordances:
            sight = f"ranks/{rank}/extensions/sight"
            new[f"{sight}/inherited_O"] = tensors["inherited"]
            new[f"{sight}/patches_EC"] = tensors[f"frames/{rank}/sight/patches"]
            new[f"{sight}/labels_EL"] = tensors[f"frames/{rank}/sight/labels"]
        for index, group in enumerate(its_state["groups"]):
            for row, record in group["trajectories"]:
                _, holding, previous, chances = zip(*record.pop("steps"), strict=True)
                steps = f"ranks/{rank}/{index}/{row}/steps"
                new[f"{steps}/features"] = tensors[f"frames/{rank}/{index}/{row}"]
                new[f"{steps}/holding"] = torch.tensor(holding, dtype=torch.bool)
                new[f"{steps}/previous_skill"] = torch.tensor(previous, dtype=torch.int64)
                if has_affordances:
                    new[f"{steps}/chances"] = torch.tensor(chances, dtype=torch.float32)
                record["unsaved"] = ["guide"] if is_guided else []
    return new


def _checkpoint_to_3(state: dict[str, Any], tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """The weights get the names of a policy's version 2, and an episode's state goes into NumPy's format."""
    settings = state.get("policy", {}).get("settings", {})
    progress = state["progress"]
    algorithm = state.get("settings", {}).get("algorithm", "ppo")
    rewarded_steps = progress["steps"] - progress["imitation_steps"]
    progress["algorithms"] = {algorithm: rewarded_steps} if rewarded_steps else {}
    for its_state in state["ranks"]:
        for group in its_state["groups"]:
            # If the expert has taken every step so far, the episodes in flight are its own.
            group["demonstrated"] = [] if rewarded_steps else [row for row, _ in group["trajectories"]]
    new = {}
    for key, tensor in tensors.items():
        if found := re.fullmatch(r"(weights/|optimiser/)(.+)", key):
            key = found[1] + _renamed(found[2], settings)
        elif found := re.fullmatch(r"(ranks/\d+/extensions/)([^/]+)(/.+)", key):
            key = found[1] + _renamed(f"{found[2]}.", settings).removesuffix(".") + found[3]
        elif found := re.fullmatch(r"(ranks/\d+/\d+/\d+/)state/(.+)", key):
            key = f"{found[1]}npy/{found[2]}"
            tensor = _as_npy(tensor.numpy())
        elif key.endswith("/steps/digest"):
            continue
        new[key] = tensor
    if "policy" in state:
        state["policy"]["format_version"] = 2
    return new


def _checkpoint_to_4(tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Version 3 kept tables over all pairs of skills, for each step of an episode and in the history."""
    import torch  # Slow to import.

    is_tied = "weights/head.from_summary.weight" in tensors
    new = dict(tensors)
    for key, tensor in tensors.items():
        episode, _, column = key.partition("/steps/")
        if re.fullmatch(r"ranks/\d+/extensions/step_features\.\w+/same_(verb|argument)_AA", key):
            del new[key]
        elif column == "led_to":
            del new[key]
            if is_tied:
                steps, skills, _ = tensor.shape
                new[f"{episode}/steps/sighted"] = tensor
                new[f"{episode}/steps/sighted_after"] = torch.arange(skills).repeat(steps, 1)
        elif column == "held_thing":
            held_A = new.pop(key)[-1, 0].numpy()
            left_AA = new.pop(f"{episode}/steps/whereabouts")[-1].numpy()
            new[f"{episode}/npy/whereabouts.held"] = _as_npy(
                np.array(held_A.argmax() if held_A.any() else -1)
            )
            new[f"{episode}/npy/whereabouts.left"] = _as_npy(np.argwhere(left_AA))
    return new


def _checkpoint_to_5(state: dict[str, Any], tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """What filled the hand was in an episode's record, and the history kept its constants apart.

    Each cached instruction had a copy of its batch, and simulators were dealt episodes from one generator.
    """
    new = {key: tensor for key, tensor in tensors.items() if "/extensions/step_features.history/" not in key}
    for rank, its_state in enumerate(state["ranks"]):
        batches: dict[tuple[str, ...], int] = {}
        texts = [
            (text, batches.setdefault(tuple(its), len(batches))) for text, its in its_state["instructions"]
        ]
        its_state["instructions"] = {"texts": texts, "batches": list(batches)}
        for index, group in enumerate(its_state["groups"]):
            for env in group["env"].get("workers", [group["env"]]):
                env["seeds"] = []
            for row, record in group["trajectories"]:
                episode = f"ranks/{rank}/{index}/{row}"
                filler = record.pop("filled_by", None)
                hand = [record.pop("holding", False), -1 if filler is None else filler]
                new[f"{episode}/npy/hand"] = _as_npy(np.array(hand))
                record |= {"forgotten": 0, "training_seed": None, "lines": [], "unsaved": []} | record
                if f"{episode}/steps/pooled features" not in new:
                    record["unsaved"].append("step_features.pooling")
    if "settings" in state and "skills" in (policy := state["policy"]):
        idle = idle_parts(policy["skills"], Interface.of(policy.get("interface", {})))
        state["settings"] |= {key: False for key in idle if key in state["settings"]}
    return new


def _as_npy(array: np.ndarray) -> "Tensor":
    import torch  # Slow to import.

    np.save(file := io.BytesIO(), array)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _add_later_keys(state: dict[str, Any]) -> None:
    """To a checkpoint's. Version 1 also needs `checkpoint_policy` and `checkpoint_settings`."""
    state |= {"stages": [], "unvalidated": None, "contents": {}} | state
    state["policy"] = {"revisions": {}, "env_statistics": {}} | state.get("policy", {})
    state["earlier_runs"] = _history(state.get("earlier_runs", ()))


def checkpoint_policy(state: Mapping[str, Any], file: Path, policy_version: int) -> dict[str, Any]:
    """Version 1 left it to the config.json of its run's policy, which may have trained on since."""
    if state["format_version"] > 1:
        return dict(state["policy"])
    beside = file.parent.parent / "policy/config.json"
    if not beside.is_file():
        raise InputError(f"{file} is from an earlier release, and must stay in its run's folder.")
    config = storage.parse_versioned(beside.read_bytes(), beside, policy_version)
    config["history"][-1] |= {key: state["progress"][key] for key in ("steps", "imitation_steps", "seconds")}
    return config | {"scores": None}


def checkpoint_settings(state: Mapping[str, Any], run: Path, assumed: Mapping[str, object]) -> Flat:
    """Version 1 left them to its run's config.yaml. Without that, all but the policy's are `assumed`."""
    if state["format_version"] > 1:
        return dict(state["settings"])
    with suppress(InputError):
        if is_whole(entries := read_yaml(run / "config.yaml")):
            return entries
    logging.getLogger(__name__).warning(
        "Warning: %s is lost or damaged, so these settings are taken on trust.", run / "config.yaml"
    )
    with suppress(OSError, ValueError, LookupError, TypeError):
        of_policy = policy_settings(json.loads((run / "policy/config.json").read_bytes())["settings"])
        return overlaid(assumed, dotted(of_policy, "policy."))
    return dict(assumed)


def stages(stored: Sequence[Mapping[str, Any]], latest: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A checkpoint's. Where only a setting's `latest` value was kept, that stands for all of its steps."""
    first, *later = [dict(stage) for stage in stored] or [{}]
    recorded = {key for stage in stored for key in stage}
    return [{key: value for key, value in latest.items() if key not in recorded} | first, *later]


def policy_config(stored: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """All of a config.json but its settings."""
    config: dict[str, Any] = {
        "contents": {},
        "revisions": {},
        "interface": {},
        "env_statistics": {},
        "translation": {},
        **stored,
    }
    config["history"] = _history(stored.get("history", ()), source.name)
    # The text of an environment's keywords was written into the notes on the scores.
    scores = config.setdefault("scores", None)
    for run in config["history"] if scores else ():
        for key in (key for key, shown in shareable(run).items() if shown == WITHHELD):
            told = f"{key}={run['env_kwargs'][key]}"
            scores["notes"] = [note.replace(told, f"{key}={WITHHELD}") for note in scores["notes"]]
    return config


def card(text: str, comment: str) -> str:
    """With today's `comment` on edits."""
    return re.sub(r"<!-- llarp .* your edits\. -->", comment, text, count=1)


def episodes_source(stored: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of a history, or of a dataset's `sources`. Its file was once kept only as it was typed."""
    return {**stored, "episodes_file": stored.get("episodes_file") or stored.get("episodes")}


def _history(stored: Sequence[Mapping[str, Any]], folder_name: str = "") -> list[dict[str, Any]]:
    later: dict[str, Any] = {"algorithm": "ppo", "demonstration_steps": 0, "measure": "auto"}
    runs = [episodes_source(run) | {key: x for key, x in later.items() if key not in run} for run in stored]
    for shown in filter(None, (run.get("demonstrations") for run in runs)):
        shown["sources"] = list(map(episodes_source, shown.get("sources", ())))
    # Before runs recorded their settings, only its folder's name said that validation chose a policy.
    if runs and folder_name == "best" and "settings" not in runs[-1]:
        runs[-1]["chosen_by_validation"] = True
    return runs


def summary(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """An evaluation's results.json."""
    found: dict[str, Any] = {"protocol": "paper", "measure": "success", "wider_reach": 0}
    found |= dict.fromkeys(("source_kind", "learned_from", "curve", "chat"))
    # Version 1 has an environment's name as its world, and nowhere else.
    is_the_benchmark = stored["world"] in ("builtin", "habitat", "habitat (stand-in scenes)")
    found["env"] = None if is_the_benchmark else stored["world"].rpartition(":")[2]
    # It did not name its video either, and never left two.
    found["video"] = next(
        (name for name in ("episodes.gif", "episodes.mp4") if (folder / name).exists()), None
    )
    found |= stored
    for score in found["splits"].values():
        score.setdefault("measure", found["measure"])

    history = found["training"] = _history(stored.get("training", ()), Path(stored["agent"]).name)
    of_learning = {key: x for key, x in VALUES_BEFORE.items() if key.startswith(("ppo.", "task."))}
    for its_stages in filter(None, (run.get("settings") for run in history)):
        its_stages[0] = of_learning | its_stages[0]
    if found["curve"] and "settings" not in found:
        # It drew the planner's success and the warm-up too. A point pools the steps since the one before.
        imitated = history[-1].get("imitation_steps", 0) if history else 0
        found["curve"] = [point for (start, _), point in pairwise(found["curve"]) if start > imitated]
    return found


def learning_settings(history: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> dict[str, Any]:
    """What a run's `config` must add to a history from before those had their settings."""
    return {} if history and "settings" in history[-1] else dict(config)


def metrics(lines: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Before they had `envs`, the planner's success was logged under the same name as the policy's."""
    imitated = max((line.get("imitation_steps", 0) for line in lines), default=0)
    updates = [dict(line) for line in lines]
    for update in (update for update in updates if "envs" not in update):
        # The number of ranks shows in the steps of an update.
        update["envs"] = max(config["ppo.num_envs"], lines[0]["steps"] // config["ppo.rollout_steps"])
        if update["steps"] <= imitated:
            update |= {"success": None, "episode_reward": None}
    return updates


def had_other_tokens(tokenizer: Any) -> bool:
    """A method's parts of version 1 recorded no model, and gave each its start token, wanted or not."""
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    then = start + tokenizer("1", add_special_tokens=False)["input_ids"]
    return bool(tokenizer("1")["input_ids"][: len(then)] != then)
