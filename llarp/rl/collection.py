"""Plays the policy to fill a rollout. At each time, for each vector environment:

    1. step it with the skills that were chosen
    2. record the rewards and endings, and which part of which episode each row played
    3. show the policy the new observation, and record its values
    4. sample the next skills

A row whose episode has ended rests for one step, in which its environment restarts it.
Shapes: R rows that are decided, A skills.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from llarp.common.devices import start_to_host, to_device
from llarp.envs.protocol import USUAL_STEPS, Action, Array, Env, Expert, Info, Observation
from llarp.policy.actor import Actor
from llarp.policy.decoders.base import Decision
from llarp.policy.spans import Trajectory
from llarp.rl.rollout import Finished, Rollout, Segment
from llarp_base.errors import InputError


def collect(
    collectors: Sequence["Collector"],
    length: int,
    rng: np.random.Generator,
    is_late: Callable[[int], bool] = lambda _: False,
    demonstrate: bool = False,
    first_decisions: Sequence[Decision] | None = None,
) -> Rollout:
    """Step every row `length` times under the current weights, or until `is_late(steps so far)`.

    Collectors take turns, so one's environments step while a GPU is still deciding for another's.
    With the `first_decisions` of episodes that have just started, a row is idle once its own has ended.
    """
    policy = collectors[0].actor.policy
    sizes = [collector.env.num_envs for collector in collectors]
    if first_decisions is None:
        collectors[0].actor.store.reserve(length * sum(sizes))
    rollout = Rollout(length, sum(sizes), policy.device, policy.interface.action_width)
    decisions: list[Decision | None] = (
        [None] * len(collectors) if first_decisions is None else [*first_decisions]
    )
    turns = [
        _Turns(collector, rollout, sum(sizes[:index]), rng, demonstrate, decisions[index])
        for index, collector in enumerate(collectors)
    ]
    for time in range(length):
        if is_late(time):
            break
        for turn in turns:
            turn.step()
    return rollout


def collect_groups(collectors: Sequence["Collector"], size: int, rng: np.random.Generator) -> Rollout:
    """One whole episode in each row, which `size` neighbouring rows share."""
    first_decisions = [collector.begin(int(rng.integers(1 << 63)), size) for collector in collectors]

    def have_ended(_time: int) -> bool:
        return not any(collector.playing.any() for collector in collectors)

    limit = max(collector.step_limit for collector in collectors)
    overtime = max(collector.env.metadata.get("overtime_until", 0) for collector in collectors)
    rollout = collect(collectors, max(limit, overtime), rng, have_ended, first_decisions=first_decisions)

    # Room for overtime that no episode used would only slow the objective down.
    rollout.length = max(limit, *(segment.time + segment.length for segment in rollout.segments))
    rollout.columns = {name: column[: rollout.length + 1] for name, column in rollout.columns.items()}
    return rollout


class Collector:
    """One vector environment, the actor that plays it, and their episodes in flight."""

    def __init__(self, env: Env, actor: Actor) -> None:
        self.env = env
        self.actor = actor
        self.playing = np.ones(env.num_envs, bool)
        """The other rows have ended, and restart on their next step."""
        self.returns = np.zeros(env.num_envs)
        self.demonstrated = np.zeros(env.num_envs, bool)
        """Whether the expert has taken a step of each row's episode."""
        self.step_limit = 0
        """The highest limit among the episodes that it began with."""

    def begin(self, seed: int, group_size: int = 1) -> Decision:
        """Start a new episode in every row, and decide its first step."""
        if group_size > 1:
            observation, info = self.env.reset(seed=seed, options={"group_size": group_size})
        else:
            observation, info = self.env.reset(seed=seed)
        self.playing[:] = True
        self.returns[:] = 0
        self.demonstrated[:] = False
        self.step_limit = int(self.limits(info).max())
        starts = dict.fromkeys(range(self.env.num_envs))
        # A group's members are compared with each other, so they play under the same conditions.
        seeds = self.seeds(np.random.default_rng(seed))
        shared = [seeds[row - row % group_size] for row in starts]
        return self.actor.observe(observation, starts, training_seeds=shared, scores=False)

    def seeds(self, rng: np.random.Generator) -> list[int]:
        """One for each row, in case an episode starts there."""
        return list(rng.integers(1 << 53, size=self.env.num_envs).tolist())

    def limits(self, info: Info) -> Array:
        """Of each row's episode."""
        usual = np.full(self.env.num_envs, self.env.metadata.get("max_episode_steps", USUAL_STEPS))
        return info.get("max_episode_steps", usual)

    def trajectories(self) -> dict[int, Trajectory]:
        return {row: self.actor.trajectories[row] for row in np.flatnonzero(self.playing).tolist()}

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Between two rollouts, as JSON values and tensors."""
        records = []
        tensors: dict[str, Tensor] = {}
        for row in self.trajectories():
            record, own = self.actor.save_row(row)
            records.append((row, record))
            tensors |= {f"{row}/{key}": tensor for key, tensor in own.items()}
        state = {"env": self.env.snapshot(), "returns": self.returns.tolist(), "trajectories": records}
        state["demonstrated"] = np.flatnonzero(self.demonstrated).tolist()
        return state, tensors

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.env.restore(state["env"])
        self.returns = np.array(state["returns"])
        self.demonstrated = np.isin(np.arange(self.env.num_envs), state["demonstrated"])
        self.playing[:] = False
        for row, record in state["trajectories"]:
            own = {key.partition("/")[2]: x for key, x in tensors.items() if key.startswith(f"{row}/")}
            self.actor.load_row(row, record, own)
            self.playing[row] = True


class _Turns:
    """A collector's part of one rollout, which has its rows from `first_row` on."""

    def __init__(
        self,
        collector: Collector,
        rollout: Rollout,
        first_row: int,
        rng: np.random.Generator,
        demonstrate: bool,
        first_decision: Decision | None,
    ) -> None:
        self._collector = collector
        self._rollout = rollout
        self._rng = rng
        (self._episodes_rng,) = rng.spawn(1)
        self._demonstrate = demonstrate
        self._restarts = first_decision is None
        self._rows = slice(first_row, first_row + collector.env.num_envs)
        self._time = 0
        """How many steps it has taken."""
        self._open: dict[int, Segment] = {}
        """By row, the segment that its next step would extend."""

        rows = np.flatnonzero(collector.playing)
        decision = first_decision
        if decision is None and len(rows):
            # The weights have changed since these rows were last decided.
            decision = collector.actor.refresh_cache(rows.tolist(), scores=False)
        self._choose(rows, decision)

    def step(self) -> None:
        """Carry out the skills that were chosen, and start on choosing the next."""
        collector = self._collector
        acted = collector.playing
        skills = self._wait_for_skills().numpy().copy()
        taken: list[Action] = skills.tolist()
        collector.actor.take({row: taken[row] for row in np.flatnonzero(acted).tolist()})
        observation, rewards, terminated, truncated, info = collector.env.step(skills)

        # Without restarts, the environment plays on in a row that has ended, and none of that counts.
        counts = acted | self._restarts
        terminated = terminated & counts
        ended = terminated | (truncated & counts)
        self._record(acted, terminated, rewards, info)
        collector.returns += info.get("own_reward", rewards) * acted
        self._record_numbers(acted, info)
        self._extend_segments(acted)
        self._finish_episodes(ended, info)
        collector.playing = counts & ~ended
        self._time += 1

        # A time limit says nothing about the state, so what it cuts off is still observed and valued.
        rows = np.flatnonzero(counts & ~terminated)
        previous_skills = {row: taken[row] if acted[row] else None for row in rows.tolist()}
        self._choose(rows, self._observe(observation, previous_skills, info))

    def _record(self, acted: Array, terminated: Array, rewards: Array, info: Info) -> None:
        rollout = self._rollout
        valid = info["valid"]
        task = info.get("task", np.zeros_like(acted))
        columns = {"acted": acted, "terminated": terminated, "valid": valid, "reward": rewards, "task": task}
        # One transfer serves them all.
        on_device = to_device(np.stack(list(columns.values()), dtype=np.float32), rollout.device)
        for name, column in zip(columns, on_device, strict=True):
            rollout[name][self._time, self._rows] = column
        rollout.steps += int(acted.sum())
        rollout.invalid += int((acted & ~valid).sum())
        self._collector.demonstrated |= acted & self._demonstrate

    def _record_numbers(self, acted: Array, info: Info) -> None:
        for numbers, has_acted in zip(info.get("numbers", ()), acted, strict=False):
            for name, number in numbers.items() if has_acted else ():
                tally = self._rollout.numbers.setdefault(name, [0.0, 0])
                tally[0] += number
                tally[1] += 1

    def _extend_segments(self, acted: Array) -> None:
        """A new segment also starts where the actor renews a trajectory, for its text or its length."""
        for row in np.flatnonzero(acted).tolist():
            trajectory = self._collector.actor.trajectories[row]
            segment = self._open.get(row)
            if segment is None or segment.trajectory is not trajectory:
                segment = Segment(trajectory, len(trajectory.slots) - 1, self._rows.start + row, self._time)
                self._open[row] = segment
                self._rollout.segments.append(segment)
            segment.length += 1

    def _finish_episodes(self, ended: Array, info: Info) -> None:
        returns = self._collector.returns
        demonstrated = self._collector.demonstrated
        limits = self._collector.limits(info)
        for row in np.flatnonzero(ended).tolist():
            trajectory = self._open.pop(row).trajectory
            steps = trajectory.forgotten + len(trajectory.slots)
            success = None if info["success"][row] is None else bool(info["success"][row])
            needed = int(info["success_step"][row]) if "success_step" in info else steps
            efficiency = bool(success) * max(1 - needed / int(limits[row]), 0.0)
            episode = Finished(
                info["family"][row], success, steps, float(returns[row]), efficiency, bool(demonstrated[row])
            )
            self._rollout.finished.append(episode)
        returns[ended] = 0
        demonstrated[ended] = False

    def _observe(
        self, observation: Observation, previous_skills: Mapping[int, Action | None], info: Info
    ) -> Decision | None:
        if not previous_skills:
            return None
        seeds = self._collector.seeds(self._episodes_rng)
        actor = self._collector.actor
        return actor.observe(observation, previous_skills, info.get("frame_since"), seeds, scores=False)

    def _choose(self, rows: Array, decision: Decision | None) -> None:
        """Record the values, and sample the skills on the policy's device."""
        rollout = self._rollout
        time = self._time
        env = self._collector.env
        row_R = to_device(self._rows.start + rows, rollout.device)
        if decision is not None:
            rollout["value"][time, row_R] = decision.values_N
        if time == rollout.length:
            return

        # Resting rows draw too, so that no row's numbers depend on when another's episode ends.
        actor = self._collector.actor
        uniform = self._rng.random((env.num_envs, actor.draws))
        if decision is not None:
            if self._demonstrate:
                skill_R = to_device(self._demonstration()[rows], rollout.device)
            else:
                skill_R, decision = actor.draw(rows.tolist(), decision, uniform[rows])
            rollout["skill"][time, row_R] = skill_R.to(rollout["skill"].dtype)
            # An expert's skill is not spelled, since imitation takes no ratio.
            if not (self._demonstrate and actor.policy.layout.spells):
                rollout["log_probability"][time, row_R] = decision.log_probability(skill_R)
        self._wait_for_skills = start_to_host(rollout["skill"][time, self._rows])

    def _demonstration(self) -> Array:
        env = self._collector.env
        playing = self._collector.playing
        if not isinstance(env, Expert):
            raise InputError("run.imitation_steps needs an environment with an expert.")
        width = self._collector.actor.policy.interface.action_width
        skills = np.zeros((len(playing), width), np.float32) if width else np.zeros(len(playing), np.int64)
        skills[playing] = env.expert_skills(np.flatnonzero(playing).tolist())
        return skills
