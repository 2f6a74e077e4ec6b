"""An episode as a conversation, in a VLM's own chat template. For SmolVLM:

    prompt    <|im_start|>User: {instruction}<end_of_utterance>
    step      User:<fake_token_around_image><global-img>{frame}<fake_token_around_image><end_of_utterance>
              Assistant:
    answer     {skill}<end_of_utterance>

The instruction has a turn of its own. So it comes before every image, and is computed once.
"""

from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from llarp.models.settings import FRAME, SKILL, TEXT
from llarp.models.vlm import Vlm
from llarp_base.errors import InputError

_TASK = "{task}"


class ChatTexts(NamedTuple):
    before_task: str
    after_task: str
    step: str
    answer: str


def chat_texts(vlm: Vlm, cameras: int, has_text: bool) -> ChatTexts:
    task = _turn("user", _text(_TASK))
    step = _turn("user", *[{"type": "image"}] * cameras, *[_text(TEXT)] * has_text)
    answer = _turn("assistant", _text(SKILL))
    try:
        tasked = _rendered(vlm, [task], asks=False)
        asked = _rendered(vlm, [task, step], asks=True)
        answered = _rendered(vlm, [task, step, answer], asks=False)
        asked_again = _rendered(vlm, [task, step, answer, step], asks=True)
    except (TemplateError, ValueError) as error:
        raise _unusable(vlm, str(error)) from error
    step_text = asked.removeprefix(tasked)
    if not (asked.startswith(tasked) and answered.startswith(asked) and asked_again == answered + step_text):
        raise _unusable(vlm, "a later turn changes the text of an earlier one")

    # A space belongs to the token that follows it.
    before_task, _, after_task = tasked.rstrip(" ").partition(_TASK)
    step_text = tasked.removeprefix(tasked.rstrip(" ")) + step_text
    answer_text = answered.removeprefix(asked).rstrip(" ")
    tokenizer = vlm.processor.tokenizer
    if answer_text.endswith(SKILL):
        answer_text += tokenizer.eos_token or "\n"
    if tokenizer.bos_token and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
        before_task = before_task.removeprefix(tokenizer.bos_token)
    step_text = step_text.replace(str(vlm.processor.image_token), _frame_in_its_markers(vlm))
    return ChatTexts(before_task, after_task, step_text, answer_text)


def _frame_in_its_markers(vlm: Vlm) -> str:
    """What the processor puts in the place of an image's token."""
    processor = vlm.processor
    black = np.zeros((vlm.pixels_a_side, vlm.pixels_a_side, 3), np.uint8)
    marker = str(processor.image_token)
    inputs = processor(text=[marker], images=[[black]], add_special_tokens=False, **vlm.image_options)
    pieces = processor.tokenizer.convert_ids_to_tokens([int(token) for token in inputs["input_ids"][0]])
    before, *_, after = "".join(pieces).split(marker)
    return f"{before}{FRAME}{after}"


def _rendered(vlm: Vlm, turns: list[dict[str, Any]], asks: bool) -> str:
    return str(vlm.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks))


def _turn(role: str, *content: dict[str, str]) -> dict[str, Any]:
    return {"role": role, "content": list(content)}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _unusable(vlm: Vlm, cause: str) -> InputError:
    return InputError(
        f"the chat template of {vlm.name} cannot lay out an episode: {cause}. Write policy.step_prompt "
        "yourself, and the template is not used."
    )
