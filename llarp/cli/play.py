"""`llarp play`."""

import dataclasses
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from language_rearrangement import text
from language_rearrangement.catalogue import PLACE_NAMES, STOP, SURFACES
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.episodes.record import checked_instruction
from language_rearrangement.goal_text import goal_in_words, subgoals_in_words
from language_rearrangement.goals import NEVER
from language_rearrangement.worlds import Frames
from llarp.cli import play_env
from llarp.common.terminal import cell
from llarp.config.settings import PlaySettings
from llarp.envs.rearrangement import make_world
from llarp.evaluation import animation, results
from llarp.evaluation.agents import Turn, skill_names
from llarp.evaluation.causes import cause_of_failure
from llarp.evaluation.lookup import episode_with
from llarp_base.errors import InputError, unknown

_COLUMNS = 72
_SAMPLES = "The policy samples its skills. With greedy=true it takes the likeliest."


def run(settings: PlaySettings, console: Console) -> None:
    if play_env.is_wanted(settings):
        play_env.run(settings, console)
        return
    video = animation.VideoFile(settings.out, "runs/play.gif")
    given = None if settings.instruction is None else checked_instruction(settings.instruction)
    if given and settings.episode:
        raise InputError("an episode has its own sentence. Give one of them.")
    if not settings.episode and (settings.episodes or settings.tasks):
        raise InputError("say which of those to play, as episode=ID.")
    game = _Game(settings, console)
    video.make_folder()
    if settings.episode:
        game.play(None, asks=not game.policy)
    elif given and game.policy:
        game.play(given, asks=False)
    elif game.policy:
        while sentence := _ask(console, "Instruction (Enter to quit)> "):
            try:
                game.play(checked_instruction(sentence), asks=True)
            except InputError as error:
                console.print(str(error))
    else:
        game.play(given or "Free play.", asks=True)
    if game.film:
        console.print(f"Wrote {video.write(game.film)}.")


class _Game:
    """A typed sentence has no goal, so nothing judges it and the player says when it ends. An episode has."""

    def __init__(self, settings: PlaySettings, console: Console) -> None:
        self._settings = settings
        self._console = console
        self._world = make_world(settings)
        self.policy = None
        if settings.policy:
            from llarp.policy.policy import Policy  # Slow to import.

            self.policy = Policy.from_pretrained(
                settings.policy, device=settings.device, precision=settings.precision
            )
            console.print("The policy takes its likeliest skill." if settings.greedy else _SAMPLES)
        its_id = settings.episode or f"new_scenes/{settings.seed}/0"
        self._scene = episode_with(its_id, settings.episodes, settings.tasks, self._world)
        self.film: list[animation.Shot] = []
        for surface in SURFACES:
            pairs = zip(self._scene.objects, self._scene.categories, strict=True)
            lying = sorted({category for placed, category in pairs if placed.receptacle == surface})
            console.print(f"{PLACE_NAMES[surface]}: {', '.join(lying)}")

    def play(self, typed: str | None, asks: bool) -> None:
        episode = dataclasses.replace(self._scene, instruction=typed, goal=NEVER) if typed else self._scene
        sentence = episode.instruction
        if not typed:
            self._console.print(cell(f"Instruction: {sentence}"))
        has_stop = self.policy is not None and len(self.policy.skills) > STOP
        options: dict[str, Any] = {
            # An episode is played as an evaluation would, down to the pixels.
            "image_size": self.policy.settings.image_size if self.policy and not typed else animation.SIZE,
            "require_stop": has_stop,
            "max_steps": self._settings.steps,
        }
        with closing(
            RearrangementVectorEnv(episodes=[episode], shuffle=False, world=self._world, **options)
        ) as env:
            names = skill_names(env)
            agent = None
            if self.policy:
                from llarp.evaluation.policy_agent import PolicyAgent

                agent = PolicyAgent(self.policy, env, self._settings.greedy)
            observation = env.reset()[0]
            previous = None
            ended = False
            rngs = {0: np.random.default_rng(self._settings.seed if typed else episode.seed)}
            start = [animation.Shot(observation["image"][0], sentence, "start", lingers=True)]
            while not ended:
                skill: int | None = None
                choices = ""
                if agent:
                    (action,) = agent.act(Turn(observation, {0: previous}, rngs))
                    assert isinstance(action, int)
                    skill = action
                    choices = (
                        "  [" + ", ".join(f"{names[s]} {share:.0%}" for s, share in agent.choices[0]) + "]"
                    )
                if asks:
                    self._show(observation["image"][0], text.surroundings(env.tasks[0]))
                    if (skill := self._choose(names, skill)) is None:
                        return
                assert skill is not None
                observation, _, terminated, truncated, _ = env.step(np.array([skill]))
                task = env.tasks[0]
                previous = skill
                ended = terminated[0] or truncated[0]
                self._console.print(f"{task.steps}. {text.feedback(task)}{choices}")
                frame = observation["image"][0]
                shot = animation.step_shot(frame, sentence, task.steps, names[skill], task.last_valid)
                self.film += [*start, shot] if task.steps == 1 else [shot]
            if typed:
                ending = "This policy's episodes end at stop or a failure."
                self._console.print("Out of steps." if truncated[0] else ending)
                return
            verdict = {
                "goal": goal_in_words(episode),
                "subgoals": subgoals_in_words(task),
                "plan": agent and agent.plan(0),
                "success": task.success,
                "cause": task.success or cause_of_failure(task.skills, truncated[0], task),
                "steps": task.steps,
            }
            self._console.print(*map(cell, results.story(verdict)), sep="\n")
            self.film[-1] = animation.with_outcome(self.film[-1], task.success)

    def _choose(self, names: list[str], proposed: int | None) -> int | None:
        offer = "" if proposed is None else f"Enter for '{names[proposed]}', "
        known = [name.lower() for name in names]
        while (typed := _ask(self._console, f"{offer}a skill, ? for all, q to end> ")) not in (None, "q"):
            if (name := " ".join(str(typed).lower().split())) in known:
                return known.index(name)
            if not name and proposed is not None:
                return proposed
            self._console.print(", ".join(names) if name in ("?", "") else str(unknown("skill", name, names)))
        return None

    def _show(self, frame: Frames, words: str) -> None:
        if self._console.is_terminal and self._console.color_system:
            # Each character shows two pixels, one above the other.
            side = min(_COLUMNS, self._console.width) // 2 * 2
            small = np.asarray(Image.fromarray(frame).resize((side, side)))
            for upper, lower in zip(small[::2].tolist(), small[1::2].tolist(), strict=True):
                pairs = zip(upper, lower, strict=True)
                styles = (Style(color=Color.from_rgb(*a), bgcolor=Color.from_rgb(*b)) for a, b in pairs)
                self._console.print(Text.assemble(*(("▀", style) for style in styles)))
        self._console.print(words)


def _ask(console: Console, prompt: str) -> str | None:
    try:
        return console.input(prompt, markup=False).strip()
    except (EOFError, KeyboardInterrupt):
        console.print()
        return None
