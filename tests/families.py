"""A tiny random model of each family of backbones, in a folder as transformers saves it."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "? the to a sofa sink apple and bring put on from table left right counter".split()  # noqa: SIM905
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3_ROPE, "head_dim": 12, "attention_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 12},
    "gemma2": {"head_dim": 12, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **_MIXED},
    "gemma3_text": {"head_dim": 12, "query_pre_attn_scalar": 5, **_MIXED},
    "phi3": {"sliding_window": 4, "num_key_value_heads": 4},
    "gpt2": {},
    "idefics3": {},
}


def tiny_model(family, **changes):
    torch.manual_seed(0)
    fields, kind = _SIZES | FAMILIES.get(family, {}) | changes, transformers.AutoModelForCausalLM
    if family == "idefics3":
        fields = {"text_config": fields | {"model_type": "llama"}, "vision_config": TOWER, "pad_token_id": 0}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(transformers.AutoConfig.for_model(family, **fields), attn_implementation="eager")
    # Norms and biases start at values that would hide a mistake in using them.
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token=WORDS[0]).save_pretrained(folder)
    return str(folder)
