"""Tiny random VLMs with their processors and chat templates, in folders as transformers saves them."""

from unittest.mock import patch

import torch
import transformers
from families import TOWER
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from language_rearrangement import SKILLS

_MARKERS = "<s>", "</s>", "<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
_OF_TASKS = "action 0 1 red blue door slowly wait press"
_NAMES = sorted({word for name in (*SKILLS, _OF_TASKS) for word in str(name).split()})
WORDS = ["?", *_MARKERS, "\n", ":", "the", "to", "user", "assistant", "USER", "ASSISTANT", *_NAMES]
_TEXT = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_IMAGES_FIRST = """{% for m in messages %}{{ m.role | upper }}: \
{% for c in m.content if c.type == 'image' %}<image>
{% endfor %}{% for c in m.content if c.type == 'text' %}{{ c.text }}{% endfor %}\
{{ '</s>' if m.role == 'assistant' }} \
{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"""
_IN_ORDER = """{% for m in messages %}<s>{{ m.role + '\n' }}{% for c in m.content %}\
{{ c.text if c.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{{ '</s>\n' }}\
{% endfor %}{{ '<s>assistant\n' if add_generation_prompt }}"""


def saved_vlm(family, folder):
    torch.manual_seed(0)
    splitter = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
    splitter.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|\S|\n"), "removed", invert=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, unk_token="?", eos_token="</s>", additional_special_tokens=list(_MARKERS)
    )
    config, processor = _llava(tokenizer) if family == "llava" else _qwen(family, tokenizer)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    # Under torchrun, transformers would have only the first rank write.
    with patch("torch.distributed.is_initialized", lambda: False):
        model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _llava(tokenizer):
    config = transformers.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=TOWER | {"model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 32},
        image_token_index=WORDS.index("<image>"),
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, transformers.LlavaProcessor(images, tokenizer, chat_template=_IMAGES_FIRST, **options)


def _qwen(family, tokenizer):
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4}
    if family == "qwen2_vl":
        tower |= {"embed_dim": 16, "hidden_size": 32}
    else:
        tower |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 3, 3]}
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    markers = {f"{key}_token_id": WORDS.index(f"<|{name}|>") for key, name in names.items()}
    config = transformers.AutoConfig.for_model(
        family, text_config=_TEXT | {"rope_parameters": rope}, vision_config=tower, **markers
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64)
    kind = transformers.Qwen2VLProcessor if family == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    return config, kind(images, tokenizer, transformers.Qwen2VLVideoProcessor(), chat_template=_IN_ORDER)
