"""A chat model behind an OpenAI-compatible endpoint."""

import base64
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import imageio.v3 as iio

from language_rearrangement.errors import InputError, RunError
from llarp.baselines.chat import Question
from llarp.settings import ChatSettings

KEY_VARIABLE = "LLARP_API_KEY"
_AT_ONCE = 8
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
_WORTH_RETRYING = (408, 409, 429)
_ROUNDS_OF_SILENCE = 3


class Endpoint:
    def __init__(self, settings: ChatSettings) -> None:
        try:
            self._url = httpx.URL(str(settings.endpoint))
        except httpx.InvalidURL as error:
            raise InputError(f"agent.endpoint is not a URL: {error}.") from error
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InputError("agent.endpoint must be a URL such as http://localhost:8000/v1.")
        if not settings.model:
            raise InputError("agent.endpoint needs agent.model, the name that the server knows it by.")
        path = self._url.path.rstrip("/").removesuffix("/chat/completions")
        self._url = self._url.copy_with(path=f"{path}/chat/completions")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has, such as a curly quote.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._settings, self._lock = settings, threading.Lock()
        self.counts: Counter[str] = Counter()
        # It starts one short, so that an endpoint that has never answered ends the run at once.
        self._silent_rounds, self._last_trouble = _ROUNDS_OF_SILENCE - 1, ""

    def answer(self, questions: Sequence[Question]) -> list[str | None]:
        client = httpx.Client(headers=self._headers, timeout=self._settings.timeout)
        with client, ThreadPoolExecutor(_AT_ONCE) as pool:
            replies = list(pool.map(lambda question: self._ask(client, question), questions))
        self._silent_rounds = 0 if any(reply is not None for reply in replies) else self._silent_rounds + 1
        if self._silent_rounds >= _ROUNDS_OF_SILENCE:
            raise RunError(
                f"{self._url.host} does not answer ({self._last_trouble}). Check agent.endpoint, or raise "
                "agent.timeout or agent.retries."
            )
        return replies

    def _ask(self, client: httpx.Client, question: Question) -> str | None:
        body = {
            "model": self._settings.model,
            "messages": _messages(question),
            "temperature": 0,
            "max_tokens": self._settings.reply_tokens,
        }
        pause = 0.0
        for attempt in range(self._settings.retries + 1):
            if attempt:
                self._count("retries")
                time.sleep(min(max(pause, _FIRST_PAUSE * 2 ** min(attempt, 20)), _LONGEST_PAUSE))
            try:
                response = client.post(self._url, json=body)
            except httpx.RequestError as error:
                self._last_trouble = f"{type(error).__name__}: {error}"
                if isinstance(error, httpx.TimeoutException):
                    self._count("timeouts")
                continue
            if response.is_success:
                return _text(response)
            self._last_trouble = f"status {response.status_code}"
            if not response.is_server_error and response.status_code not in _WORTH_RETRYING:
                raise InputError(
                    f"{self._url.host} refused the request with status {response.status_code}. Check "
                    f"agent.endpoint, agent.model and {KEY_VARIABLE}. It said: {response.text[:300]!r}"
                )
            asked = response.headers.get("Retry-After", "")
            pause = float(asked) if asked.isdecimal() else 0.0
        return None

    def _count(self, event: str) -> None:
        with self._lock:
            self.counts[event] += 1


def _messages(question: Question) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in question.messages]
    if question.frame is not None:
        png = base64.b64encode(iio.imwrite("<bytes>", question.frame, extension=".png")).decode()
        messages[-1]["content"] = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}},
            {"type": "text", "text": messages[-1]["content"]},
        ]
    return messages


def _text(response: httpx.Response) -> str:
    """A body of another shape reads as an empty reply, which then counts as unparsable."""
    try:
        content = response.json()["choices"][0]["message"]["content"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return content if isinstance(content, str) else ""
