"""What a zero-shot agent asks of a chat model, wherever that runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from language_rearrangement.worlds import Frames

REASONING_TOKENS = 4096
"""Room for a reply that reasons first."""


class Question(NamedTuple):
    messages: Sequence[tuple[str, str]]
    """Each a role and its text."""
    frame: Frames | None = None
    """Goes with the last message."""
    other_frames: Sequence[Frames] = ()
    """Come before it: those of earlier steps, and of other cameras."""
    start: str = ""
    """A local model's reply goes on from this text, and does not repeat it."""

    @property
    def frames(self) -> list[Frames]:
        return [] if self.frame is None else [*self.other_frames, self.frame]


@dataclass
class Exchange:
    answer: str
    """The reply without its reasoning."""
    reply: str
    cut_off: bool
    prompt_tokens: int | None
    reply_tokens: int | None
    """Both are None if a server does not say."""
    model: str | None = None
    was_sampled: bool = False


OnReply = Callable[[int, Exchange], None]
"""Gets a question's place and its exchange, as soon as the reply is there."""


class Chat(Protocol):
    counts: Counter[str]
    about: dict[str, object]
    """Its keys in `results.json`. An endpoint learns some of them from the replies."""
    reply_tokens: int

    def answer(self, questions: Sequence[Question], on_reply: OnReply | None = None) -> list[str]:
        """Without reasoning, and greedy by default. If one cannot be had it raises, so nothing is scored."""

    def recall(self, exchange: Exchange) -> None:
        """Count an earlier exchange as its own."""
