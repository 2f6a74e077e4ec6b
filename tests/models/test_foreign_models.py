"""A model whose parts do not fit is refused by cause."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tiny import saved_llama

WORDS = ["?", "move", "the", "to", "sofa"]
TRAIN = "train", "preset=smoke", "policy.language=model", "policy.head=tied", "run.total_steps=1"


def configured(**changes):
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def without_vocabulary():
    Path("model/tokenizer.json").unlink()
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')


def with_weight(name, value):
    weights = safetensors.torch.load(Path("model/model.safetensors").read_bytes())
    weights = (
        weights | {name: value} if value is not None else {k: w for k, w in weights.items() if k != name}
    )
    safetensors.torch.save_file(weights, "model/model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_vocabulary, "has no vocabulary"),
        (lambda: saved_llama(Path("model"), ["?", "der", "Apfel"]), "knows none of the words"),
        (lambda: saved_llama(Path("model"), ["?", "1", "2"]), "knows none of the words"),
        (lambda: saved_llama(Path("other"), [*WORDS, "a"])[1].save_pretrained("model"), "not of one model"),
        (lambda: configured(intermediate_size=32), "do not fit its config.json"),
        (lambda: configured(num_hidden_layers=1), "more layers than its config.json"),
        (lambda: with_weight("model.norm.weight", None), "lacks weights, such as model.norm.weight"),
        (lambda: with_weight("model.norm.weight", torch.full([16], torch.nan)), "not finite"),
        (
            lambda: Path("model/model.safetensors").write_text("version https://git-lfs.x/spec"),
            "git lfs pull",
        ),
        (lambda: Path("model/model.safetensors").write_bytes(b"\0" * 300), "header"),
        (lambda: Path("model/model.safetensors").unlink(), "model.safetensors"),
        (lambda: Path("model/config.json").write_text("{"), "JSON"),
    ],
)
def test_a_local_model_is_refused_by_its_own_fault_and_never_by_the_network(llarp, damage, message):
    saved_llama(Path("model"), WORDS)
    damage()
    code, printed = llarp(*TRAIN)
    last = printed.splitlines()[-1]
    assert (code, message in last, "network" in last) == (2, True, False), last
