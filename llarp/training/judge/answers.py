"""How likely the judge is to give an answer: a local model is read, and an endpoint is asked."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llarp.common.devices import choose_device, choose_reading_dtype
from llarp.config.settings import JudgeSettings
from llarp.evaluation.chat.protocol import Question
from llarp.models.backbone import Backbone
from llarp.models.likelihood import Query, log_likelihoods
from llarp.models.loading import load_causal_model
from llarp.training.judge.prompt import Asked
from llarp_base.errors import InputError, RunError


class LocalAnswers:
    """It continues the question as plain text, so it needs no chat template."""

    def __init__(self, name: str, device: str, precision: str) -> None:
        chosen = choose_device(device)
        dtype = choose_reading_dtype(precision, chosen)
        whole, self._tokeniser = load_causal_model(name, dtype, "judge.model")
        self._model = Backbone.frozen(whole, name, chosen)

    def probabilities(self, asked: Sequence[Asked]) -> list[float]:
        tokeniser = self._tokeniser
        questions = {text: (*tokeniser.start, *tokeniser.encode(text)) for text in {q for q, _ in asked}}
        answers = {text: tuple(tokeniser.encode_within(f" {text}")) for text in {a for _, a in asked}}
        queries = [Query(questions[question], answers[answer]) for question, answer in asked]
        return list(map(math.exp, log_likelihoods(self._model, queries)))


class EndpointAnswers:
    def __init__(self, settings: JudgeSettings) -> None:
        from llarp.evaluation.chat.endpoint import Endpoint  # Slow to import.

        with _naming_the_judges_settings():
            self._endpoint = Endpoint(settings)

    def probabilities(self, asked: Sequence[Asked]) -> list[float]:
        """1 if the reply begins with the answer's words, and otherwise 0."""
        with _naming_the_judges_settings():
            replies = self._endpoint.answer([Question([("user", question)]) for question, _ in asked])
        pairs = zip(replies, asked, strict=True)
        return [float(_words(reply).startswith(_words(answer))) for reply, (_, answer) in pairs]


def _words(text: str) -> str:
    """Each ends with a space, so that `yesterday` does not begin with `yes`. Mere signs stay as they are."""
    return "".join(f"{word} " for word in re.findall(r"[^\W_]+", text.lower())) or text.strip()


@contextmanager
def _naming_the_judges_settings() -> Iterator[None]:
    """The client's messages name those of a chat agent."""
    try:
        yield
    except (InputError, RunError) as error:
        message = re.sub(r"\bagent\.(?=endpoint|model|reply_tokens|timeout|retries)", "judge.", str(error))
        raise type(error)(message) from error
