"""Plays a policy in a batch of episodes, with one cached decoding step per environment step."""

import copy
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llarp.common.devices import start_to_device, to_device
from llarp.envs.protocol import Action, Array
from llarp.models.attention import Integers, KVCache
from llarp.models.tokens import common_start
from llarp.policy.decoders.base import Decision
from llarp.policy.decoders.words import WordsDecoder
from llarp.policy.extension import Extension
from llarp.policy.graph import StepGraph
from llarp.policy.instruction import Instruction
from llarp.policy.model import LLaRP
from llarp.policy.observing import append_steps, note_unnamed, start_features
from llarp.policy.readings import encoded_again
from llarp.policy.sequence import Cached
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.speller import Speller
from llarp.policy.steps import Slots, StepStore
from llarp_base.errors import InputError

_USUAL_INSTRUCTION = 60
_USUAL_EPISODE = 34
_RECORDED = "forgotten", "training_seed"


class SetAside(NamedTuple):
    trajectory: Trajectory
    past_TL2HE: Tensor | None
    """Its keys and values, if the policy has any."""


class Actor:
    """Owns the episode of each of `rows` environments, and their keys and values."""

    def __init__(
        self, policy: LLaRP, rows: int, *, compile: bool = False, store: StepStore | None = None
    ) -> None:
        """Actors whose episodes are learned from in one batch share a `store`."""
        self.policy = policy
        self.store = store or StepStore()
        if compile and not policy.layout.is_plain:
            raise InputError(
                "compile=true needs steps of one length, with no words among them. Leave it out."
            )
        self._written: dict[int, list[int]] = {}
        """By row, what the cache has of the latest step's answer."""
        self.trajectories: dict[int, Trajectory] = {}
        # Compiled decoding starts with room for a whole episode, since growing would compile it again.
        room = _USUAL_INSTRUCTION + _USUAL_EPISODE * policy.layout.soft_tokens if compile else 0
        self._cache = KVCache(
            rows,
            prompt_PL2HE=policy.language.shared_PL2HE,
            first_layer=policy.language.first_layer,
            room=room,
        )
        # Layers in 8 bits have compiled loops of their own, which torch cannot trace.
        has_graph = compile and policy.lstm is None and not policy.language.has_int8_steps
        self._graph = StepGraph(policy, self._cache) if has_graph else None

    @torch.no_grad()
    def observe(
        self,
        observation: Mapping[str, Any],
        previous_skills: Mapping[int, Action | None],
        frame_since: Integers | None = None,
        training_seeds: Sequence[int] | None = None,
        scores: bool = True,
    ) -> Decision:
        """Take in a vector environment's observation, and decide for the rows of `previous_skills`.

        Each row gives the skill that led here, or None if this is the start of an episode. With the
        environment's `info["frame_since"]`, a frame that an episode has had before is not encoded again.
        Training gives a seed for each row, from which features vary the episodes that start now.
        Without `scores`, the words decoder gives the values alone, and `draw` spells a skill.
        """
        policy = self.policy
        rows = list(previous_skills)
        frames = observation["image"]
        graph = self._graph if rows == list(range(len(self._cache.lengths))) else None
        sent = start_to_device(frames, rows, policy.device) if graph and graph.encodes else None
        if sent:
            # These only keep the place of those that the graph gives.
            features: Callable[[], Tensor] = partial(policy.vision.as_black, len(rows))
        else:
            features = start_features(
                policy.vision, self.store, self.trajectories, frames, previous_skills, frame_since
            )
        spans, restarted = self._append(observation, previous_skills, features, training_seeds)
        # A trajectory that was renewed has more than one step to read.
        if graph and not spans.start_B[restarted].any():
            self._restart(restarted)
            return graph(spans, sent() if sent else None)
        if sent:
            spans.steps.write({"features": policy.vision(sent())})
        return self._decide(rows, spans, restarted, scores)

    def set_aside(self, row: int) -> SetAside:
        """Its episode, so that `last_values` can add a step after the row has begun another."""
        self._cache.lengths[row] -= len(self._written.pop(row, ()))
        return SetAside(self.trajectories[row], self._cache.past(row) if self._cache.layers_2BHTE else None)

    @torch.no_grad()
    def last_values(
        self,
        episodes: Sequence[SetAside],
        skills: Sequence[Action],
        observation: Mapping[str, Any],
        frame_since: Integers,
    ) -> Tensor:
        """Add what each one's last skill led to, and value it."""
        other = Actor(self.policy, len(episodes), store=self.store)
        other.trajectories = dict(enumerate(episode.trajectory for episode in episodes))
        if pasts := [episode.past_TL2HE for episode in episodes if episode.past_TL2HE is not None]:
            other._cache.restart(range(len(pasts)), pasts)
        return other.observe(observation, dict(enumerate(skills)), frame_since, scores=False).values_N

    @torch.no_grad()
    def refresh_cache(self, rows: Sequence[int], scores: bool = True) -> Decision:
        """Compute the KV cache again, which new weights have outdated, and decide the latest step again."""
        policy = self.policy
        trajectories = [self.trajectories[row] for row in rows]
        if policy.language.is_trained:
            texts = [trajectory.text for trajectory in trajectories]
            for trajectory, fresh in zip(trajectories, policy.language.reread(texts), strict=True):
                # What was read on is the pretrained model's, so it has not changed.
                old = trajectory.instruction
                trajectory.instruction = replace(fresh, read_on=old.read_on, batch=old.batch)
        spans = Spans.latest(trajectories)
        if policy.vision.is_tuned:
            spans.steps.write(encoded_again(policy.vision, spans.steps))
        return self._decide(list(rows), spans, rows, scores)

    @property
    def draws(self) -> int:
        """How many uniform numbers `draw` takes for each row."""
        interface = self.policy.interface
        return len(interface.parts) * max(interface.parts, default=0) or len(
            interface.centre or self.policy.skills
        )

    @torch.no_grad()
    def draw(self, rows: Sequence[int], decision: Decision, uniform: Array) -> tuple[Tensor, Decision]:
        """Sample a skill for each of the rows that were just decided, without `scores`.

        `uniform` has numbers in [0, 1). The decision that is returned has the skills' log-probabilities.
        """
        device = decision.values_N.device
        if not self.policy.layout.spells:
            return decision.distribution.sample(to_device(1 - uniform, device)), decision
        speller = self._speller(rows, decision)
        skills, spelled = speller.draw([np.random.default_rng(int(u * 2**53)) for u in uniform[:, 0]])
        return to_device(np.array(skills), device), spelled

    def take(self, skills: Mapping[int, Action | None]) -> None:
        """Note the skill that each row carries out. `observe` does so too, but no step follows an end."""
        if self.policy.layout.spells:
            for row, skill in skills.items():
                if skill is not None:
                    self.policy.layout.take(self.trajectories[row].lines[-1], int(np.asarray(skill)))

    def _append(
        self,
        observation: Mapping[str, Any],
        previous_skills: Mapping[int, Action | None],
        features: Callable[[], Tensor],
        training_seeds: Sequence[int] | None,
    ) -> tuple[Spans, list[int]]:
        """Returns the new steps, and the rows whose trajectories are new."""
        policy = self.policy
        rows = list(previous_skills)
        self.take(previous_skills)
        if starting := [row for row in rows if previous_skills[row] is None]:
            texts = [observation["instruction"][row] for row in starting]
            seeds = training_seeds and [training_seeds[row] for row in starting]
            self._begin(starting, texts, policy.language.instructions(texts), seeds)
        renewed = self._renew_outdated(rows, observation["instruction"])
        spans = append_steps(policy, self.store, self.trajectories, features(), observation, previous_skills)
        if shortened := self._fit_into_context(rows, starting + renewed):
            renewed += shortened
            spans = Spans.latest([self.trajectories[row] for row in rows])
        return spans, sorted({*starting, *renewed})

    def _restart(self, rows: Sequence[int]) -> None:
        """Their keys and values are those of their instructions again."""
        if rows:
            self._cache.restart(rows, [self.trajectories[row].instruction.past_TL2HE for row in rows])

    def _decide(self, rows: list[int], spans: Spans, restarted: Sequence[int], scores: bool) -> Decision:
        """One pass: over all steps of the `restarted` rows, and the latest step of the others."""
        policy = self.policy
        if policy.lstm is not None:
            # It has no keys and values, so it reads every step again.
            held_B = 0 * spans.start_B
        elif restarted:
            self._restart(restarted)
            held_B = np.where(np.isin(rows, restarted), 0, spans.start_B)
        else:
            held_B = spans.start_B
        owed = [] if policy.layout.is_plain else list(map(self._owed, rows, held_B.tolist()))
        decision: Decision = policy(spans, Cached(self._cache, rows, held_B, owed))
        return self._speller(rows, decision).score() if scores and policy.layout.spells else decision

    def _owed(self, row: int, held: int) -> list[int]:
        """What the cache lacks of the answer to the last of the steps that it holds."""
        written = self._written.pop(row, [])
        if not held:
            return []
        answer = self.policy.layout.answer(self.trajectories[row].lines[held - 1])
        # The skill that was taken need not be the one that was spelled.
        kept = common_start(written, answer)
        self._cache.lengths[row] -= len(written) - kept
        return answer[kept:]

    def _speller(self, rows: Sequence[int], valued: Decision) -> Speller:
        policy = self.policy
        assert isinstance(policy.head, WordsDecoder)
        for row in rows:
            self._cache.lengths[row] -= len(self._written.get(row, ()))
        trajectories = [self.trajectories[row] for row in rows]
        backbone = policy.language.backbone
        speller = Speller(policy.head, policy.layout, backbone, self._cache, rows, trajectories, valued)
        self._written.update(zip(rows, speller.written, strict=True))
        return speller

    def save_row(self, row: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its episode so far, as JSON values and tensors."""
        trajectory = self.trajectories[row]
        steps = Spans.latest([trajectory]).context
        tensors = {f"steps/{name}": steps[name] for name in self.store.columns}
        tensors |= {f"npy/{name}": _as_npy(name, array) for name, array in trajectory.state.items()}
        record: dict[str, Any] = {"text": trajectory.text, "batch": trajectory.instruction.batch}
        record["unsaved"] = []
        record["lines"] = list(map(self.policy.layout.record, trajectory.lines))
        return record | {name: getattr(trajectory, name) for name in _RECORDED}, tensors

    @torch.no_grad()
    def load_row(self, row: int, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Take up what `save_row` gave. Call `refresh_cache` before going on."""
        (instruction,) = self.policy.language.prefill_again([(record["text"], record["batch"])])
        self.trajectories[row] = trajectory = self._trajectory(record["text"], instruction)
        vars(trajectory).update({name: record[name] for name in _RECORDED})
        trajectory.lines = list(map(self.policy.layout.restored, record["lines"]))
        note_unnamed(self.policy, trajectory)
        trajectory.slots += self.store.claim(len(tensors["steps/features"]))
        steps = Spans.latest([trajectory]).context
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "steps":
                steps.write({name: tensor.to(self.policy.device)})
            else:
                trajectory.state[name] = np.load(io.BytesIO(tensor.numpy().tobytes()), allow_pickle=False)
        for name, extension in self.policy.extensions.items():
            if name in record["unsaved"]:
                self._replay(extension, trajectory)

    def _replay(self, extension: Extension, trajectory: Trajectory) -> None:
        """Have it work out its state and columns again, from the episode's steps."""
        extension.begin([trajectory])
        for step in range(len(trajectory.slots)):
            spans = Spans([trajectory], np.array([step]), np.array([step + 1]))
            spans.steps.write(extension.observe(spans))

    def _trajectory(self, text: str, instruction: Instruction) -> Trajectory:
        return Trajectory(text, instruction, Slots(self.store))

    def _begin(
        self,
        rows: Sequence[int],
        texts: Sequence[str],
        instructions: Sequence[Instruction],
        training_seeds: Sequence[int | None] | None = None,
    ) -> None:
        trajectories = list(map(self._trajectory, texts, instructions))
        for trajectory, seed in zip(trajectories, training_seeds or (), strict=False):
            trajectory.training_seed = seed
        self.trajectories.update(zip(rows, trajectories, strict=True))
        for extension in self.policy.extensions.values():
            extension.begin(trajectories)
        # Now, and not at the first checkpoint, which may be hours away.
        for name, array in trajectories[0].state.items():
            _check_storable(name, array)

    def _renew_outdated(self, rows: Sequence[int], texts: Sequence[str]) -> list[int]:
        """Renews and returns the rows whose text has changed, or whose episode is too long to keep."""
        playing = self.trajectories
        most = self.policy.settings.memory_steps
        outdated = [row for row in rows if texts[row] != playing[row].text or len(playing[row].slots) > most]
        for row in outdated:
            steps = len(playing[row].slots)
            self._renew(row, texts[row], most // 4 if steps > most else steps)
        return outdated

    def _fit_into_context(self, rows: Sequence[int], new: Sequence[int]) -> list[int]:
        """Renews and returns the rows whose latest step would run past the model's context.

        The cache has nothing yet of the trajectories in the `new` rows.
        """
        policy = self.policy
        if policy.lstm is not None:
            return []
        room_after_preamble = policy.language.room
        if policy.layout.is_plain:
            # The others cannot get there with one more step, and looking at each would take a GPU's time.
            lengths_B = self._cache.lengths + policy.layout.soft_tokens
            rows = sorted({*new, *np.flatnonzero(lengths_B > room_after_preamble).tolist()} & {*rows})
        shortened = []
        for row in rows:
            trajectory = self.trajectories[row]
            room = room_after_preamble - trajectory.instruction.hidden_TD.shape[0]
            of_words = [line.length for line in trajectory.lines]
            lengths = of_words or [policy.layout.soft_tokens] * len(trajectory.slots)
            if sum(lengths) <= room:
                continue
            *earlier, latest = lengths
            if latest > room:
                raise InputError(
                    f"one step takes {latest:,} tokens, and the model's context has room for {room:,} after "
                    "the instruction. Shorten the texts, or choose another policy.language."
                )
            # Half stays free, or else every step would compute the whole sequence again.
            for_earlier = min(room // 2, room - latest)
            fitting = sum(total <= for_earlier for total in accumulate(reversed(earlier)))
            self._renew(row, trajectory.text, fitting + 1)
            shortened.append(row)
        return shortened

    def _renew(self, row: int, text: str, kept: int) -> None:
        """Its last `kept` steps go on in a new trajectory.

        The old one stays as it is, since the steps that were decided in it are still to be learned from.
        """
        old = self.trajectories[row]
        dropped = len(old.slots) - kept
        self._begin([row], [text], self.policy.language.instructions([text]), [old.training_seed])
        new = self.trajectories[row]
        new.slots = old.slots.shared_from(dropped)
        new.lines = old.lines[dropped:]
        new.forgotten = old.forgotten + dropped
        new.last_skill = old.last_skill
        new.holding = old.holding
        # With another instruction, what the extensions have just begun with takes the place of the old.
        new.state = copy.deepcopy(old.state) | ({} if text == old.text else new.state)


def _check_storable(name: str, array: object) -> None:
    if not isinstance(array, np.ndarray | np.generic | int | float) or np.asarray(array).dtype.hasobject:
        raise InputError(
            f"trajectory.state[{name!r}] must be a NumPy array that holds no Python objects, since it goes "
            f"into checkpoints. It is {array!r:.100}."
        )


def _as_npy(name: str, array: NDArray[Any]) -> Tensor:
    """NumPy's own format takes every shape and type, which a tensor does not."""
    _check_storable(name, array)
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
