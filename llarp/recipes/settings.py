"""The recipes' settings. Each feature's module has the formula that its numbers stand in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llarp.common.interface import Interface, Skill, names_of
from llarp.config.plugins import Part, built_in
from llarp.config.schema import setting
from llarp.policy.features.settings import FeatureSettings, TiedFeatureSettings
from llarp.policy.settings import Conflict

PRESETS_ARE = "Made for carrying things about a house"
ARGUMENT = "{argument}"


@dataclass(kw_only=True)
class ReplySettings:
    held_line: str = setting(
        " {argument} to the", "follows the prompt; steps go by it while that fills the hand", is_prose=True
    )
    empty_line: str = setting(
        " {argument} from the", "branches off in its place; steps go by it with an empty hand", is_prose=True
    )
    next_line: str = setting(
        " {argument}, the", "follows a held line, and leads to the next thing", is_prose=True
    )
    most_lines: int = setting(4, "held lines in one reply", least=1, most=64)
    least_weight: float = setting(0.1, "a reply ends where going on is less likely", least=1e-9, most=1)


@dataclass(kw_only=True)
class GivingWaySettings:
    least_share: float = setting(0.1, "of its probability, which a thing always keeps", least=1e-9, most=1)
    struck_discount: float = setting(12.0, "taken off the logit of a place where the held thing was left")
    habit_weight: float = setting(1.5, "of where training's episodes have ended, in a second guess")


@dataclass(kw_only=True)
class TiedRecipeSettings(TiedFeatureSettings):
    """The recipes' part in the tied decoder."""

    reply_share: float = setting(0.9, "of the reply in a name's logit, beside the step's", least=0, most=1)
    left_discount: float = setting(2.0, "taken off the logit of a thing that it has put down")


@dataclass(kw_only=True)
class Settings(FeatureSettings):
    replies: bool = setting(False, "the language model first spells out its own answer to the prompt")
    reply: ReplySettings = field(default_factory=ReplySettings)
    whereabouts: bool = setting(False, "show it what it has put down, and where")
    gives_way: bool = setting(False, "strike out each pair of a thing and a place that it has tried")
    giving_way: GivingWaySettings = field(default_factory=GivingWaySettings)
    tied: TiedRecipeSettings = field(default_factory=TiedRecipeSettings)

    def built_in_additions(self, interface: Interface) -> dict[str, Part]:
        found = super().built_in_additions(interface)
        if self.replies:
            found["step_features.replies"] = built_in("llarp.recipes.reply:Reply", self)
        if self.whereabouts:
            found["step_features.whereabouts"] = built_in("llarp.recipes.whereabouts:Whereabouts", self)
        if self.gives_way:
            found["step_features.giving_way"] = built_in("llarp.recipes.giving_way:GivingWay", self)
        return found

    def slots(self) -> dict[str, tuple[str | None, str]]:
        lines = "held_line", "empty_line", "next_line"
        return super().slots() | {f"reply.{line}": (getattr(self.reply, line), ARGUMENT) for line in lines}

    def conflicts(self) -> Iterator[Conflict]:
        yield from super().conflicts()
        if self.core == "lstm" or self.train_language:
            yield from self.needing(["replies"], "a frozen transformer, with or without LoRA")
        if self.head == "words":
            yield from self.needing(["replies"], "a decoder that does not spell its own answers")

    def misfits(self, skills: Sequence[Skill], interface: Interface) -> Iterator[Conflict]:
        yield from super().misfits(skills, interface)
        if not names_of(skills):
            yield from self.needing(["replies"], "skills that have arguments")
        if not interface.has_skills:
            yield from self.needing(["whereabouts", "gives_way"], "a fixed list of actions")
