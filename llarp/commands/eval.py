"""`llarp eval`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import track

from language_rearrangement import Episode, storage
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.errors import InputError, unknown
from llarp.commands.environments import chosen_episodes, make_world
from llarp.evaluation import animation, results, runner, statistics
from llarp.evaluation.agents import NAMED_AGENTS, Agent
from llarp.evaluation.runner import Played
from llarp.ranks import Ranks, joined
from llarp.settings import EvalSettings

if TYPE_CHECKING:
    from llarp.policy.policy import Policy

_UNSEEN_IMAGE_SIZE = 16
"""For agents that never look."""


def run(settings: EvalSettings, console: Console) -> None:
    with joined(settings.device, settings.rank_timeout) as ranks:
        console.quiet = ranks.rank > 0
        evaluate(settings, ranks, console)


def evaluate(settings: EvalSettings, ranks: Ranks, console: Console, policy: "Policy | None" = None) -> None:
    """`policy` stands in for `settings.policy` if that is loaded already."""
    if not (name := settings.policy):
        raise InputError(f"say what to evaluate: policy=FOLDER, or one of {', '.join(NAMED_AGENTS)}.")
    world = make_world(settings)
    episodes = list(chosen_episodes(settings, world))
    if policy is None and name not in NAMED_AGENTS:
        policy = _load_policy(name, settings)
    has_stop = policy is not None and ("stop", "") in policy.skills
    require_stop = has_stop if settings.require_stop is None else settings.require_stop
    if policy is not None and require_stop != has_stop:
        raise InputError(f"the policy was trained with require_stop={has_stop}. Leave it so.")
    out = Path(settings.out).expanduser() if settings.out else _default_out(name)
    ranks.on_first(lambda: storage.make_folder(out))

    # Sorted, so that a simulator seldom has to change scene.
    share = sorted(range(len(episodes)), key=lambda index: episodes[index].scene)[ranks.rank :: ranks.size]
    mine = {}
    if ordered := [episodes[index] for index in share]:
        env = RearrangementVectorEnv(
            min(settings.num_envs, world.most_rows or settings.num_envs, len(ordered)),
            episodes=ordered,
            shuffle=False,
            world=world,
            image_size=policy.settings.image_size if policy else _UNSEEN_IMAGE_SIZE,
            require_stop=require_stop,
        )
        with closing(env):
            if policy and policy.reader:
                policy.reader.prepare((e.instruction for e in ordered), console)
            agent = _policy_agent(policy, env) if policy else NAMED_AGENTS[name](env)
            ending = runner.play(agent, env, ordered)
            shown = track(
                ending, "Evaluating", len(ordered), console=console, disable=not console.is_terminal
            )
            mine = {share[number]: played for number, played in shown}
    played = _gathered(mine, episodes, ranks)
    if ranks.rank > 0:
        return

    summary = {
        "agent": name,
        "privileged": name == "planner",
        "world": world.name,
        "source": settings.episodes or f"generated with seed {settings.seed}",
        "require_stop": require_stop,
        **statistics.summarise(played),
    }
    results.write_results(out, played, summary)
    console.print(results.results_table(summary))
    if showcase := animation.showcase(played, settings.gif_episodes):
        animation.write_gif(out / "episodes.gif", showcase, world, require_stop)
    console.print(f"Wrote results.json, episodes.jsonl{' and episodes.gif' * bool(showcase)} to {out}.")


def _default_out(name: str) -> Path:
    folder = Path(name).resolve()
    return Path("runs/eval", folder.parent.name if folder.name == "policy" else folder.name)


def _gathered(mine: dict[int, Played], episodes: Sequence[Episode], ranks: Ranks) -> list[Played]:
    """Every rank's results, in the order of `episodes`."""
    records = [(index, p.skills, p.valid, p.rewards, p.success) for index, p in mine.items()]
    everyones = sorted(record for part in ranks.gather(records) for record in part)
    return [Played(episodes[index], *outcome) for index, *outcome in everyones]


def _load_policy(name: str, settings: EvalSettings) -> "Policy":
    if not Path(name).expanduser().exists():
        raise InputError(f"there is no folder {name!r}, and it is an {unknown('agent', name, NAMED_AGENTS)}")
    from llarp.policy.policy import Policy

    return Policy.from_pretrained(name, device=settings.device, precision=settings.precision)


def _policy_agent(policy: "Policy", env: RearrangementVectorEnv) -> Agent:
    from llarp.evaluation.policy_agent import PolicyAgent

    if policy.skills != env.metadata["skills"]:
        raise InputError("the policy was trained with other skills than this benchmark's.")
    return PolicyAgent(policy, env.num_envs)
