"""The body of a chat completion, in the forms that servers give it."""

import json
from typing import NamedTuple

from llarp.evaluation.chat.replies import Reply

_CUT_OFF = "length", "max_tokens", "model_length"
_WITHHELD = "content_filter", "safety", "recitation", "sensitive", "refusal", "guardrail_intervened"
_BROKEN_OFF = "error", "abort", "cancelled", "insufficient_system_resource"
_REASONING_FIELDS = "reasoning", "reasoning_content", "reasoning_details", "thinking"
_USAGE = "prompt_tokens", "completion_tokens"


class NoReplyError(Exception):
    """Holds a body that came with status 200, and yet has no reply of a model's."""


class Completion(NamedTuple):
    reply: Reply
    model: str | None
    is_withheld: bool
    """A filter took the reply away, or a part of it."""
    reasoning: str
    """What came apart from the text."""
    prompt_tokens: int | None
    reply_tokens: int | None


def read(body: str) -> Completion:
    try:
        fields = json.loads(body)
        choice = fields["choices"][0]
        ending = str(choice.get("finish_reason")).lower()
        message = choice.get("message") or {}
        text, has_other_parts = _text_of(message.get("content"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise NoReplyError(body) from None
    reasoned_apart = has_other_parts or any(message.get(field) for field in _REASONING_FIELDS)
    cut_off = ending in _CUT_OFF
    is_withheld = ending in _WITHHELD or bool(message.get("refusal"))
    has_failed = fields.get("error") or choice.get("error") or ending in _BROKEN_OFF
    # An empty text alone is the model's. Beside reasoning or a tool call, the server has put it elsewhere.
    is_misplaced = not text.strip() and (reasoned_apart or message.get("tool_calls"))
    is_missing = message.get("content") is None or is_misplaced
    if has_failed or (is_missing and not (cut_off or is_withheld)):
        raise NoReplyError(body)
    reply = Reply(text, cut_off, reasoned_apart, may_begin_in_reasoning=True)
    reasoning = "\n".join(message[key] for key in _REASONING_FIELDS if isinstance(message.get(key), str))
    usage = fields["usage"] if isinstance(fields.get("usage"), dict) else {}
    tokens = (usage[key] if isinstance(usage.get(key), int) else None for key in _USAGE)
    return Completion(reply, str(fields.get("model") or "") or None, is_withheld, reasoning, *tokens)


def _text_of(content: object) -> tuple[str, bool]:
    """The text, and whether the content has other parts too, such as thinking."""
    if content is None or isinstance(content, str):
        return content or "", False
    if not isinstance(content, list):
        raise TypeError(content)
    texts = [p["text"] for p in content if p["type"] in ("text", "output_text") and not p.get("thought")]
    return "".join(texts), len(texts) < len(content)
