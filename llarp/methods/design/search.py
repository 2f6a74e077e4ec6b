"""The search for a reward, and its controls:

    for each round:
        sample proposals, showing the best so far and what came of the last round's
        train on each, and score it on the true task
    train on the best again, with fresh seeds

`no_feedback` asks the first round's question every time, and `own_reward` trains on the task's own reward.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import torch
from rich.console import Console

from llarp.cli.fitting import fitted_settings
from llarp.common.terminal import printable
from llarp.envs.designed_reward import DesignedReward, Variables
from llarp.envs.rearrangement import examined
from llarp.evaluation.chat.endpoint import Endpoint
from llarp.evaluation.chat.local import LocalChat
from llarp.evaluation.chat.protocol import Chat, Exchange, Question
from llarp.methods.design import prompt, trials
from llarp.methods.design.prompt import Proposal
from llarp.methods.design.settings import DEFAULT_MODEL, DesignSettings
from llarp.methods.design.trials import Outcome
from llarp.methods.experiment import Experiment, begun
from llarp.methods.tables import Figure, Rows, mean_of
from llarp_base.errors import InputError, RunError

_WINNERS = {"feedback": "reward.yaml", "no_feedback": "reward-no_feedback.yaml"}


def compare(settings: DesignSettings, parts: Sequence[str], console: Console) -> None:
    # What `llarp train` would refuse is refused before the model is asked.
    training = fitted_settings(trials.training(settings, str(settings.run.dir), settings.run.seed, None))
    variables = Variables(examined(training, console), settings.names)
    agent = settings.agent
    model = agent.model or DEFAULT_MODEL
    chat: Chat
    if agent.endpoint:
        chat = Endpoint(agent, agent.temperature)
        # The settings go into config.yaml, and from there to W&B.
        settings = replace(settings, agent=replace(agent, endpoint=chat.address))
    else:
        chat = LocalChat(
            model, False, agent.reply_tokens, settings.device, settings.precision, agent.temperature
        )

    with begun(settings, console, *_WINNERS.values()) as experiment:
        experiment.rests_on("agent.endpoint", "used" if agent.endpoint else "not used")
        if isinstance(chat, Endpoint):
            chat.check_model = partial(experiment.rests_on, "served_model")
        else:
            experiment.rests_on_model("agent.model", model)

        tried: Rows = {}
        retrained: Rows = {}
        notes = [f"The intervals are 95%, over {settings.seeds} seeds of {settings.episodes} episodes each."]
        for part in parts:
            winner = None
            if part in _WINNERS:
                proposals = _search(part, chat, variables, settings, experiment)
                tried |= _rows_of(part, proposals)
                winner = _winner(proposals, experiment)
                experiment.write(_WINNERS[part], winner.as_yaml().encode())
                notes.append(f"The winner with {part} is in {_WINNERS[part]}: {_in_a_line(winner)}")
            fresh = range(settings.run.seed + 1, settings.run.seed + 1 + settings.seeds)
            retrained[part] = _figures(
                [trials.outcome_of(winner, seed, settings, experiment) for seed in fresh]
            )
        found = {"Proposals": tried, "On fresh seeds": retrained}
        experiment.conclude({title: rows for title, rows in found.items() if rows}, notes)


def _search(
    part: str, chat: Chat, variables: Variables, settings: DesignSettings, experiment: Experiment
) -> list[Proposal]:
    proposals: list[Proposal] = []
    for number in range(1, settings.rounds + 1):
        shown = _shown(proposals, settings.proposals) if part == "feedback" else []
        question = prompt.question(str(settings.description), variables, shown)
        # The first round has no feedback yet, so the two searches share it.
        name = "rounds/1" if number == 1 else f"rounds/{number}-{part}"
        for reply in experiment.once(name, partial(_asked, chat, question, number, settings))["replies"]:
            proposals.append(_tried(reply, variables, settings, experiment))
    return proposals


def _asked(chat: Chat, question: Question, round_number: int, settings: DesignSettings) -> dict[str, object]:
    # A local model's replies do not depend on what was trained before, so a stop changes none.
    torch.manual_seed(1000 * settings.run.seed + round_number)
    starts = list(islice(cycle(settings.agent.starts or [""]), settings.proposals))
    exchanges: dict[int, Exchange] = {}
    chat.answer([question._replace(start=start) for start in starts], exchanges.__setitem__)
    replies = [prompt.whole_lines(start, exchanges[place]) for place, start in enumerate(starts)]
    return {"question": question.messages, "replies": replies}


def _tried(reply: str, variables: Variables, settings: DesignSettings, experiment: Experiment) -> Proposal:
    try:
        reward = prompt.reward_in(reply, variables)
    except InputError as error:
        experiment.console.print(printable(f"A proposal is refused: {error}"))
        return Proposal(reply, refusal=str(error))
    outcome = trials.outcome_of(reward, settings.run.seed, settings, experiment)
    experiment.console.print(printable(f"{_in_a_line(reward)} had {outcome}."))
    return Proposal(reply, reward, outcome)


def _best(proposals: Sequence[Proposal]) -> Proposal | None:
    """By the true task's success, then its return. Of equals, the earliest."""
    ranks = {place: its.outcome.rank for place, its in enumerate(proposals) if its.outcome}
    return proposals[max(ranks, key=ranks.__getitem__)] if ranks else None


def _shown(proposals: Sequence[Proposal], latest: int) -> list[Proposal]:
    """The best comes last, where a model heeds it most."""
    best = _best(proposals)
    return [its for its in proposals[-latest:] if its is not best] + ([best] if best else [])


def _winner(proposals: Sequence[Proposal], experiment: Experiment) -> DesignedReward:
    best = _best(proposals)
    if not (best and best.reward):
        raise RunError(
            f"no reply was a reward. They are in {experiment.path / 'rounds'}. Try a larger agent.model, in "
            "another run.dir."
        )
    return best.reward


def _rows_of(part: str, proposals: Sequence[Proposal]) -> Rows:
    rows: Rows = {}
    for number, (_, reward, outcome, _) in enumerate(proposals, start=1):
        label = f"{part} {number}: {_in_a_line(reward) if reward else 'refused'}"
        rows[label] = _figures([outcome]) if outcome else {}
    return rows


def _figures(outcomes: Sequence[Outcome]) -> dict[str, Figure]:
    figures = {}
    # A task that reports its success only when it is won has failed in the other runs.
    if any(outcome.success is not None for outcome in outcomes):
        figures["Success, %"] = mean_of([100 * (outcome.success or 0) for outcome in outcomes], 0, 100)
    return figures | {"Return": mean_of([outcome.own_return for outcome in outcomes])}


def _in_a_line(reward: DesignedReward) -> str:
    return f"`{'; '.join(reward.lines())}`"
