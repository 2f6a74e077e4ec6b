"""Success in percent from Table 5 of Szot et al. (ICLR 2024): in Habitat, and for LLaRP with a 7B model."""

from language_rearrangement import SPLITS

_TABLE = {
    "LLaRP": (99, 96, 92, 26, 8, 34, 32, 47, 95, 0, 39, 42),
    "Scratch": (90, 90, 59, 3, 3, 4, 13, 15, 58, 0, 1, 17),
    "LSTM-Flan": (98, 95, 85, 6, 4, 15, 5, 19, 83, 0, 10, 25),
    "ZS-ChatGPT": (57, 52, 58, 24, 0, 10, 11, 24, 61, 2, 5, 22),
    "ZS-LLaMA": (54, 41, 34, 3, 0, 5, 6, 6, 50, 0, 0, 12),
    "ZS-Flamingo": (24, 14, 18, 0, 0, 0, 2, 8, 24, 2, 0, 6),
}
PAPER = {name: dict(zip([*SPLITS, "total"], row, strict=True)) for name, row in _TABLE.items()}
PAPER["LSTM-LLaMA"] = {"total": 2}
