"""A chat model, with or without vision, that transformers runs in this process."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    DynamicCache,
)

from llarp.common.devices import choose_device, choose_reading_dtype, described, fused_attention, precision_of
from llarp.evaluation.chat.protocol import REASONING_TOKENS, Exchange, OnReply, Question
from llarp.evaluation.chat.replies import Reply, answer_in, left_open
from llarp.models.checks import check_tokenizer, checked_model, loading
from llarp.models.identity import identify_one
from llarp.models.kernels.onednn import prepack
from llarp.models.loading import CACHE_ARGUMENT
from llarp_base.errors import InputError

_BATCH = 16
# A processor may cut one frame into many tiles: SmolVLM's makes seventeen.
_BATCH_OF_FRAMES = 2
_PROBE = "A question."
_PLAIN_REPLY_TOKENS = 256


class LocalChat:
    def __init__(
        self, name: str, sees: bool, reply_tokens: int, device: str, precision: str, temperature: float = 0
    ) -> None:
        chosen = choose_device(device)
        source = os.path.expanduser(name)
        kinds: Any = (
            (AutoProcessor, AutoModelForImageTextToText) if sees else (AutoTokenizer, AutoModelForCausalLM)
        )
        with loading("chat model", name, "agent.model"):
            self._processor = kinds[0].from_pretrained(source, trust_remote_code=False)
            dtype = choose_reading_dtype(precision, chosen)
            self._model = checked_model(kinds[1], source, dtype=dtype)
        if not getattr(self._processor, "chat_template", None):
            raise InputError(f"{name} has no chat template. Give an instruction-tuned model as agent.model.")
        self._tokenizer = self._processor.tokenizer if sees else self._processor
        check_tokenizer(self._tokenizer, self._model, name)
        identity = {f"model_{kind}": value for kind, value in identify_one(name, "agent.model").items()}
        self.about: dict[str, object] = {"model": name, **identity, **described(chosen, precision_of(dtype))}
        self._tokenizer.padding_side = "left"
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        prepack(self._model.requires_grad_(False).eval().to(chosen))
        self._sees = sees
        self._sampling = (
            {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        )
        # A small model that never stops would spend a reasoning model's room at every request.
        may_reason = re.search("think|reason|analysis", str(self._processor.chat_template), re.I)
        self.reply_tokens = reply_tokens or (REASONING_TOKENS if may_reason else _PLAIN_REPLY_TOKENS)
        try:
            prompt = self._prompt(Question([("system", "a"), ("user", _PROBE)]))
        except TemplateError as error:
            raise InputError(
                f"{name} must accept a system message, and its chat template says: {error}"
            ) from error
        self._opening_tag = left_open(prompt.rpartition(_PROBE)[2])
        # A generation config may lack the token that ends a turn, and the model would write the next one.
        configured = self._model.generation_config.eos_token_id
        stops = [
            *(configured if isinstance(configured, list) else [configured]),
            self._tokenizer.eos_token_id,
        ]
        self._stops = [token for token in stops if token is not None]
        self.counts: Counter[str] = Counter()

    def answer(self, questions: Sequence[Question], on_reply: OnReply | None = None) -> list[str]:
        answers: list[str] = []
        batch = _BATCH_OF_FRAMES if self._sees else _BATCH
        for start in range(0, len(questions), batch):
            with fused_attention(self._model.device):
                written = self._generate(questions[start : start + batch])
            for prompt_tokens, tokens in written:
                exchange = self._exchange(prompt_tokens, tokens)
                self.recall(exchange)
                if on_reply:
                    on_reply(len(answers), exchange)
                answers.append(exchange.answer)
        return answers

    def recall(self, exchange: Exchange) -> None:
        self.counts["cut_off"] += exchange.cut_off

    def _prompt(self, question: Question) -> str:
        messages = self._messages(question)
        return str(self._processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def _exchange(self, prompt_tokens: int, tokens: list[int]) -> Exchange:
        written = list(takewhile(lambda token: token not in self._stops, tokens))
        # Special tokens stay, since the tags around reasoning may be among them.
        text = self._tokenizer.decode(written, skip_special_tokens=False)
        reply = Reply(self._opening_tag + text, cut_off=len(written) == len(tokens))
        return Exchange(
            answer_in(reply, self.reply_tokens), reply.text, reply.cut_off, prompt_tokens, len(written)
        )

    @torch.no_grad()
    def _generate(self, questions: Sequence[Question]) -> list[tuple[int, list[int]]]:
        """For each, how many tokens its prompt has, and those that the model writes."""
        texts = [self._prompt(question) + question.start for question in questions]
        frames = [list(map(Image.fromarray, q.frames)) for q in questions if q.frames]
        # As in transformers. LLaVA's template leaves the start token to its tokenizer.
        start = self._tokenizer.bos_token
        inputs = self._processor(
            text=texts,
            **{"images": frames} if frames else {},
            padding=True,
            add_special_tokens=self._sees and not (start and texts[0].startswith(start)),
            return_tensors="pt",
        ).to(self._model.device)
        if not self._sees and self._model.config.model_type == "llama":
            inputs = self._with_shared_start(inputs["input_ids"], inputs["attention_mask"])
        written = self._model.generate(
            **inputs,
            max_new_tokens=self._room_after(inputs["input_ids"].shape[1]),
            **self._sampling,
            num_beams=1,
            eos_token_id=self._stops or None,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        lengths = inputs["attention_mask"].sum(dim=1).tolist()
        return list(zip(lengths, written[:, inputs["input_ids"].shape[1] :].tolist(), strict=True))

    def _room_after(self, prompt_tokens: int) -> int:
        """For the reply. transformers would read on past the model's context."""
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if context and prompt_tokens >= context:
            raise InputError(
                f"a question takes {prompt_tokens:,} tokens, and the context of agent.model has {context:,}. "
                "Lower agent.examples or agent.earlier_frames, or choose another model."
            )
        return min(self.reply_tokens, context - prompt_tokens) if context else self.reply_tokens

    def _with_shared_start(self, tokens: Tensor, real: Tensor) -> dict[str, Any]:
        """The rules and examples are most of every question, so compute them once and pad after them."""
        rows = [row[its_real > 0].tolist() for row, its_real in zip(tokens, real, strict=True)]
        columns = zip(*(row[:-1] for row in rows), strict=False)
        if not (shared := len(list(takewhile(lambda column: len(set(column)) == 1, columns)))):
            return {"input_ids": tokens, "attention_mask": real}
        cache = DynamicCache()
        self._model.model(tokens.new_tensor([rows[0][:shared]]), **{CACHE_ARGUMENT: cache})
        cache.batch_repeat_interleave(len(rows))
        comes_later = (real == 0) | (real.cumsum(dim=1) > shared)
        order = comes_later.byte().argsort(dim=1, stable=True)
        return {
            "input_ids": tokens.gather(1, order),
            "attention_mask": real.gather(1, order),
            CACHE_ARGUMENT: cache,
        }

    def _messages(self, question: Question) -> list[dict[str, Any]]:
        if not self._sees:
            return [{"role": role, "content": text} for role, text in question.messages]
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}]} for role, text in question.messages
        ]
        messages[-1]["content"][:0] = [{"type": "image"} for _ in question.frames]
        return messages
