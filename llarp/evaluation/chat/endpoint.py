"""A chat model behind an OpenAI-compatible endpoint."""

import base64
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import sleep
from typing import Any

import httpx
import imageio.v3 as iio
import openai

from llarp.config.settings import ChatSettings
from llarp.evaluation.chat import completions
from llarp.evaluation.chat.protocol import REASONING_TOKENS, Exchange, OnReply, Question
from llarp.evaluation.chat.replies import answer_in
from llarp_base.errors import InputError, RunError

KEY_VARIABLE = "LLARP_API_KEY"
_AT_ONCE = 8
_FIRST_PAUSE = 0.25
_RATE_WINDOW = 60.0
_WORTH_RETRYING = (408, 409, 429)
_ROUNDS_OF_SILENCE = 3
_SILENCE_FIX = "Check agent.endpoint, or raise agent.timeout or agent.retries."
_NO_ROOM = re.compile(r"max(imum)?[\w ]{,20}tokens|context[ _](length|size|window)", re.IGNORECASE)
_log = logging.getLogger(__name__)


class Endpoint:
    def __init__(self, settings: ChatSettings, temperature: float = 0) -> None:
        try:
            self._url = httpx.URL(str(settings.endpoint))
        except httpx.InvalidURL as error:
            raise InputError(f"agent.endpoint is not a URL: {error}.") from error
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InputError("agent.endpoint must be a URL such as http://localhost:8000/v1.")
        if not settings.model:
            raise InputError("agent.endpoint needs agent.model, the name that the server knows it by.")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has, such as a curly quote.")
        self._settings = settings
        self._lock = threading.Lock()
        self.reply_tokens = settings.reply_tokens or REASONING_TOKENS
        self._options: dict[str, Any] = {"temperature": temperature, "max_tokens": self.reply_tokens}
        self._answered = 0
        self._served_model: str | None = None
        self._last_trouble = ""
        self.counts: Counter[str] = Counter()
        self.about: dict[str, object] = {"model": settings.model}
        self.check_model: Callable[[str], None] = lambda name: None
        """Gets the name of the model that answers, before its first answer is used."""

    @property
    def address(self) -> str:
        """Without the parts of a URL that may hold a secret."""
        return str(self._url.copy_with(userinfo=b"", query=None, fragment=None))

    def answer(self, questions: Sequence[Question], on_reply: OnReply | None = None) -> list[str]:
        """A question that failed every try is put again in the next round."""
        answers: dict[int, str] = {}
        silent_rounds = 0

        def ask(client: openai.OpenAI, number: int) -> str | None:
            exchange = self._ask(client, questions[number])
            if exchange and on_reply:
                on_reply(number, exchange)
            return exchange.answer if exchange else None

        with self._client() as client, ThreadPoolExecutor(_AT_ONCE) as pool:
            while waiting := [number for number in range(len(questions)) if number not in answers]:
                asked = pool.map(partial(ask, client), waiting)
                new = {n: answer for n, answer in zip(waiting, asked, strict=True) if answer is not None}
                answers |= new
                self.counts["unanswered"] += len(waiting) - len(new)
                silent_rounds = 0 if new else silent_rounds + 1
                if silent_rounds == _ROUNDS_OF_SILENCE or not self._answered:
                    raise RunError(f"{self._url.host} {self._last_trouble}")
        return [answers[number] for number in range(len(questions))]

    def recall(self, exchange: Exchange) -> None:
        with self._lock:
            if exchange.model:
                self._credit(exchange.model)
            if exchange.was_sampled:
                self.about["greedy"] = False
            self._answered += 1
            self.counts["cut_off"] += exchange.cut_off

    def _client(self) -> openai.OpenAI:
        path = self._url.path.rstrip("/").removesuffix("/chat/completions")
        return openai.OpenAI(
            base_url=str(self._url.copy_with(path=path, query=None, fragment=None)),
            default_query=dict(self._url.params),
            api_key="unused",  # Without one it reads OPENAI_API_KEY. `_headers` sends ours.
            timeout=self._settings.timeout,
            max_retries=0,  # `_ask` counts its retries, and waits out rate limits.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def _headers(self, client: openai.OpenAI) -> dict[str, str | openai.Omit]:
        """The client's own hold what OPENAI_* variables say, which was not meant for this server."""
        return {
            **dict.fromkeys(client.default_headers, openai.omit),
            "Accept": "application/json",
            "Content-Type": "application/json",
            "Authorization": f"Bearer {self._key}" if self._key else openai.omit,
        }

    def _ask(self, client: openai.OpenAI, question: Question) -> Exchange | None:
        """None if every try failed."""
        failures = 0
        waited = 0.0
        answered = self._answered
        while True:
            with self._lock:
                options = dict(self._options)
            asked_pause = 0.0
            is_limited = False
            try:
                return self._request(client, question, options)
            except completions.NoReplyError as error:
                self._last_trouble = f"sends no reply of the model's. {_SILENCE_FIX} {self._said(str(error))}"
            except openai.APIConnectionError as error:
                self._last_trouble = f"does not answer ({error.__cause__ or error}). {_SILENCE_FIX}"
                if isinstance(error, openai.APITimeoutError):
                    self._count("timeouts")
            except openai.APIStatusError as error:
                if self._adapt(error, options):
                    continue
                said = self._said(error.response.text)
                self._last_trouble = f"does not answer (status {error.status_code}). {_SILENCE_FIX} {said}"
                asked_pause = _asked_pause(error)
                is_limited = error.status_code == 429 and self._settings.retries > 0

            if is_limited:
                # A limit by the minute is worth waiting out for as long as any request gets through.
                if answered != self._answered:
                    answered = self._answered
                    waited = 0.0
                if waited > _RATE_WINDOW:
                    raise RunError(f"{self._url.host} still limits the rate after {waited:.0f} s. {said}")
                pause = min(max(asked_pause, waited / 2, 1.0), _RATE_WINDOW)
                waited += pause
            else:
                failures += 1
                if failures > self._settings.retries:
                    return None
                pause = min(max(asked_pause, _FIRST_PAUSE * 2 ** min(failures, 20)), _RATE_WINDOW)
            self._count("retries")
            sleep(pause)

    def _request(self, client: openai.OpenAI, question: Question, options: Mapping[str, Any]) -> Exchange:
        # The raw body, since the client does not check that it is a completion.
        body = client.chat.completions.with_raw_response.create(
            model=str(self._settings.model),
            messages=_messages(question),
            extra_headers=self._headers(client),
            **options,
        ).text
        completion = completions.read(body)
        if completion.is_withheld:
            raise RunError(
                f"{self._url.host} withheld the model's reply, so there is no score. Turn its content filter "
                f"off, or use another agent.endpoint. {self._said(body)}"
            )
        exchange = Exchange(
            answer=answer_in(completion.reply, self.reply_tokens),
            reply="\n\n".join(filter(None, [completion.reasoning, completion.reply.text])),
            cut_off=completion.reply.cut_off,
            prompt_tokens=completion.prompt_tokens,
            reply_tokens=completion.reply_tokens,
            model=completion.model,
            was_sampled=options.get("temperature") != 0,
        )
        self.recall(exchange)
        return exchange

    def _credit(self, model: str) -> None:
        """The score is that of the model which the replies name. It must be one model throughout."""
        asked = self._settings.model
        if self._served_model is None:
            self.check_model(model)
            self._served_model = model
            if model != asked:
                self.about |= {"model": model, "requested_model": asked}
                _log.warning("agent.model is %r, and %r answers. The results are the latter's.", asked, model)
        elif model != self._served_model:
            raise InputError(
                f"{self._url.host} answered with {self._served_model!r} and then with {model!r}, so the "
                f"score would be neither's. Give an agent.model that it serves with no fallback."
            )

    def _adapt(self, error: openai.APIStatusError, options: Mapping[str, Any]) -> bool:
        """Whether the request can be put otherwise. A refusal that no retry would change is raised."""
        status = error.status_code
        words = error.response.text
        if status in (400, 422) and "max_tokens" in options and "max_tokens" in words:
            with self._lock:
                self._options.pop("max_tokens", None)
                self._options["max_completion_tokens"] = self.reply_tokens
            return True
        if status in (400, 422) and "temperature" in options and "temperature" in words.lower():
            with self._lock:
                if self._options.pop("temperature", None) is not None:
                    self.about["greedy"] = False
                    _log.warning(
                        "Warning: the model takes no temperature, so it samples. %s", self._said(words)
                    )
            return True
        if not (status >= 500 or status in _WORTH_RETRYING) or "insufficient_quota" in words:
            fix = f"Check agent.endpoint, agent.model and {KEY_VARIABLE}."
            if _NO_ROOM.search(words):
                fix = f"It has no room for a reply of {self.reply_tokens:,} tokens. Lower agent.reply_tokens."
            raise InputError(
                f"{self._url.host} refused the request with status {status}. {fix} {self._said(words)}"
            ) from None
        return False

    def _said(self, body: str) -> str:
        words = body.replace(self._key, "…") if self._key else body
        return f"It said: {words[:400]!r}"

    def _count(self, event: str) -> None:
        with self._lock:
            self.counts[event] += 1


def _messages(question: Question) -> list[Any]:
    messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in question.messages]
    pngs = [base64.b64encode(iio.imwrite("<bytes>", f, extension=".png")).decode() for f in question.frames]
    if pngs:
        messages[-1]["content"] = [
            *({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}} for png in pngs),
            {"type": "text", "text": messages[-1]["content"]},
        ]
    return messages


def _asked_pause(error: openai.APIStatusError) -> float:
    """In seconds, from the response's header or its words."""
    asked = f"in {error.response.headers.get('Retry-After')}s {error.response.text[:2000]}"
    found = re.search(r"in (\d+\.?\d*) ?s", asked)
    return float(found[1]) if found else 0.0
