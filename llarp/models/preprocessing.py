"""`policy.preprocessing`: how a backbone's files are read, and how texts and frames become its inputs.

A policy has to keep the inputs that it was trained with. So `Legacy` holds all in which the policies from
before this setting differ, and none of it may change.
"""

import os
from pathlib import Path
from typing import Any

from timm.data.constants import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)
from transformers.image_processing_base import ImageProcessingMixin

from llarp.models.adapters import merge_adapter
from llarp.models.checks import loading
from llarp.models.pixels import PixelMap, lacks_processor, pixel_map
from llarp.models.settings import LanguageSettings, PreprocessingSettings
from llarp.models.tokens import Prompt, Tokeniser, plain_tokeniser, tokeniser_of
from llarp_base.errors import InputError

_WEIGHTS = ".safetensors", ".bin", ".pt", ".pth", ".model"
_BESIDE_WEIGHTS = "config.json", "tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"
_RARER = "special_tokens_map.json", "vocab.txt", "tekken.json", ".tiktoken", ".index.json", ".pth.tar"
_OF_ITS_TRAINING = "optimizer", "scheduler", "scaler", "rng_state", "training_args", "generation_config"
_GUESSED_PIXELS = {
    "clip": PixelMap(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD),
    "dinov2": PixelMap(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
}
_HALVES = PixelMap((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


class Preprocessing:
    """As the model's own tokenizer and image processor do it."""

    needs_commit = True
    """Whether an encoder that is not local must come from the Hub, where it has a commit to record."""

    def tokeniser(self, tokenizer: Any, model: Any) -> Tokeniser:
        return tokeniser_of(tokenizer, model)

    def prompt(self, tokeniser: Tokeniser, settings: LanguageSettings) -> Prompt:
        return Prompt(tokeniser, settings)

    def pixel_map(self, name: str, commit: str | None, model_type: str) -> PixelMap:
        return pixel_map(name, commit, model_type)

    def merge_adapter(self, whole: Any, folder: str, tokenizer: Any, is_cut: bool) -> None:
        merge_adapter(whole, folder, tokenizer, is_cut)

    def is_digested(self, file: Path) -> bool:
        """Whether a file in a model's folder counts for its digest."""
        is_of_the_model = file.suffix in _WEIGHTS or file.name.endswith(_BESIDE_WEIGHTS + _RARER)
        return is_of_the_model and not file.name.startswith(_OF_ITS_TRAINING)


class Legacy(Preprocessing):
    needs_commit = False

    def tokeniser(self, tokenizer: Any, model: Any) -> Tokeniser:
        """A start token whenever there is one, no end token, and markers as plain text."""
        plain = plain_tokeniser(tokenizer, model)
        return plain._replace(start=plain.empty)

    def prompt(self, tokeniser: Tokeniser, settings: LanguageSettings) -> Prompt:
        return _PromptApart(tokeniser, settings)

    def pixel_map(self, name: str, commit: str | None, model_type: str) -> PixelMap:
        """The processor's mean and deviation alone, or else a guess at them."""
        if lacks_processor(name):
            return _GUESSED_PIXELS.get(model_type.partition("_")[0], _HALVES)
        with loading("image processor of", name, "policy.vision"):
            source = os.path.expanduser(name)
            stored, _ = ImageProcessingMixin.get_image_processor_dict(source, revision=commit)
            if stored.get("do_normalize") is False:
                return PixelMap((0, 0, 0), (1, 1, 1))
            return PixelMap(stored["image_mean"], stored["image_std"])

    def merge_adapter(self, whole: Any, folder: str, tokenizer: Any, is_cut: bool) -> None:
        has_untied = merge_adapter(whole, folder, tokenizer, is_cut)
        if has_untied:
            raise InputError(
                f"the adapter in {folder} changes tied embeddings, which were merged wrongly when a policy "
                "with policy.preprocessing=legacy was trained. Train a new policy."
            )

    def is_digested(self, file: Path) -> bool:
        return file.suffix in _WEIGHTS or file.name.endswith(_BESIDE_WEIGHTS)


class _PromptApart(Prompt):
    """No token spans the preamble's end and the prompt's start."""

    def _joined(self, instruction: str) -> list[int]:
        return self._apart(instruction)


LIBRARY = Preprocessing()
LEGACY = Legacy()


def preprocessing_of(settings: PreprocessingSettings) -> Preprocessing:
    return {"library": LIBRARY, "legacy": LEGACY}[settings.preprocessing]
