"""Collection as the releases did it, in a plain loop: a row rests for one step between two episodes.

Their loss curves are of that order of steps. With it, everything else can still be held to them.
"""

import numpy as np
import torch

from llarp.rl.rollout import Finished, Rollout, Segment


def collect(collectors, length, rng, is_late=None, demonstrate=False):
    policy = collectors[0].actor.policy
    sizes = [collector.env.num_envs for collector in collectors]
    rollout = Rollout(length, sum(sizes), policy.device, policy.interface.action_width)
    turns = [_play(one, rollout, sum(sizes[:n]), rng, demonstrate) for n, one in enumerate(collectors)]
    for _ in range(length + 1):
        for turn in turns:
            next(turn)
    return rollout


def _play(collector, rollout, first_row, rng, demonstrate):
    env, actor, segments = collector.env, collector.actor, {}
    (episodes_rng,) = rng.spawn(1)
    rows = np.flatnonzero(collector.playing).tolist()
    decision = rows and actor.refresh_cache(rows, scores=False)
    for time in range(rollout.length + 1):
        at = time, [first_row + row for row in rows]
        if rows:
            rollout["value"][at] = decision.values_N
        uniform = rng.random((env.num_envs, actor.draws)) if time < rollout.length else None
        if rows and uniform is not None:
            if demonstrate:
                playing = [row for row in rows if collector.playing[row]]
                known = dict(zip(playing, env.expert_skills(playing), strict=True))
                skill = torch.tensor([known.get(row, 0) for row in rows])
            else:
                skill, decision = actor.draw(rows, decision, uniform[rows])
            rollout["skill"][at] = skill.to(rollout["skill"].dtype)
            if not (demonstrate and actor.policy.layout.spells):
                rollout["log_probability"][at] = decision.log_probability(skill)
        yield

        own, acted = slice(first_row, first_row + env.num_envs), collector.playing
        skills = rollout["skill"][time, own].numpy().copy()
        taken = {row: skills[row].tolist() for row in np.flatnonzero(acted).tolist()}
        actor.take(taken)
        observation, rewards, terminated, truncated, info = env.step(skills)
        columns = {"acted": acted, "terminated": terminated, "valid": info["valid"], "reward": rewards}
        for name, column in (columns | {"task": info.get("task", 0 * acted)}).items():
            rollout[name][time, own] = torch.tensor(column)
        rollout.steps += len(taken)
        rollout.invalid += int((acted & ~info["valid"]).sum())
        collector.returns += info.get("own_reward", rewards) * acted
        for row in taken:
            trajectory = actor.trajectories[row]
            if row not in segments or segments[row].trajectory is not trajectory:
                segments[row] = Segment(trajectory, len(trajectory.slots) - 1, first_row + row, time)
                rollout.segments.append(segments[row])
            segments[row].length += 1
            if terminated[row] or truncated[row]:
                steps, reward = len(trajectory.slots), float(collector.returns[row])
                success = None if info["success"][row] is None else bool(info["success"][row])
                rollout.finished.append(Finished(info["family"][row], success, steps, reward, 0, demonstrate))
                collector.returns[row] = 0
        collector.playing = ~(terminated | truncated)
        if rows := np.flatnonzero(~terminated).tolist():
            previous = {row: taken.get(row) for row in rows}
            seeds = collector.seeds(episodes_rng)
            decision = actor.observe(observation, previous, info.get("frame_since"), seeds, scores=False)
