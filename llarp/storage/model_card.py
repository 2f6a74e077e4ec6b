"""A policy's README.md, as the Hugging Face Hub shows it."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from llarp.common.markup import markdown_table, markdown_text
from llarp.config.plugins import DECODERS
from llarp.storage import upgrade

_COMMENT = "<!-- llarp writes this card again at each save, until you edit it. Then it keeps your edits. -->"
_BACKBONES = "Role", "Model", "Revision", "Terms"
_TRAINING = "World", "Episodes", "Algorithm", "Seed", "Steps", "Of those, imitation", "Minutes"
_SCORES = "Split", "Episodes", "Success", "Efficiency"
_RETURNS = "Split", "Episodes", "Return"
_ROLES = {"language": "language model", "reader": "the guided agent's reader", "vision": "image encoder"}
_TERMS = {
    "HuggingFaceTB/Smol": "Apache 2.0",
    "timm/resnet18.a1_in1k": "Apache 2.0",
    "google/flan-t5": "Apache 2.0",
    "google/siglip": "Apache 2.0",
    "facebook/dinov2-small": "Apache 2.0",
    "vc1-": "CC BY-NC 4.0: no commercial use",
    "meta-llama/": "Meta's licence for it",
    "random:": "random weights",
}


def card(config: Mapping[str, Any]) -> str:
    """From what config.json holds. Stored cards count as edited once this is reworded."""
    settings = config["settings"]
    history = config["history"]
    scores = config["scores"]
    backbones = {key: settings[key] for key in _ROLES if settings.get(key)}
    on_the_hub = [name.partition(":")[0] for key, name in backbones.items() if key in config["revisions"]]
    metadata = {"base_model": on_the_hub, "library_name": "llarp"}
    kind = DECODERS.caveats.get(settings["head"], "LLaRP")
    terms = "Using them needs the backbones, under the terms above."
    if any("habitat" in str(run.get("world")).lower() for run in history):
        terms += " It was trained in Habitat, whose ReplicaCAD 1.5 and Fetch assets allow no commercial use."
    front = yaml.safe_dump({key: value for key, value in metadata.items() if value})
    paragraphs = [
        f"---\n{front}pipeline_tag: robotics\ntags:\n- llarp\n---\n{_COMMENT}",
        "# A policy for llarp",
        f"This is {kind}, with the decoder {markdown_text(settings['head'])}. "
        "The folder holds the trained weights only.",
        "```sh\nllarp eval policy=FOLDER_OR_HUB_ID\n```",
        "## Backbones",
        _table(_BACKBONES, [_backbone(key, name, config) for key, name in backbones.items()]),
        "## Training",
        _table(_TRAINING, map(_run, history)) if history else "It has not been trained.",
        "## Scores",
        markdown_text(" ".join(scores["notes"])) if scores else "",
        _scores(scores) if scores else "It has not been evaluated in its run.",
        "## Terms",
        f"Its author sets the terms of these weights. {terms}",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def is_edited(content: bytes | None, config: bytes | None) -> bool:
    """Whether there is a card, and it is not the one that the config.json beside it gives."""
    if content is None:
        return False
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        text = upgrade.card(content.decode(), _COMMENT)
        return text.splitlines() != card(json.loads(config or "{}")).splitlines()
    return True


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return markdown_table(heading, rows).strip()


def _backbone(key: str, name: str, config: Mapping[str, Any]) -> list[str]:
    digest = config["contents"].get(f"policy.{key}")
    revision = config["revisions"].get(key) or (f"local files, {digest[:12]}" if digest else "")
    terms = next((terms for start, terms in _TERMS.items() if name.startswith(start)), "see its own card")
    return [_ROLES[key], markdown_text(os.path.basename(name) if digest else name), revision, terms]


def _run(run: Mapping[str, Any]) -> Sequence[str]:
    episodes = os.path.basename(run.get("episodes") or run.get("tasks") or "generated")
    if seen := run.get("evaluation_splits"):
        episodes += f", which evaluate {', '.join(seen)}"
    if shown := run.get("demonstrations"):
        episodes += f", and demonstrations by {shown['agent']}"
    words = run.get("world"), episodes, run["algorithm"], run["seed"]
    counts = run["steps"], run["imitation_steps"], round(run["seconds"] / 60)
    return [*(markdown_text(str(word)) for word in words), *(f"{count:,}" for count in counts)]


def _scores(scores: Mapping[str, Any]) -> str:
    if scores.get("measure") == "return":
        splits = scores["splits"].items()
        return _table(_RETURNS, ([markdown_text(name), str(s["episodes"]), _return(s)] for name, s in splits))
    rows = [
        [markdown_text(name), str(s["episodes"]), f"{s['success']:.0%}", f"{s['efficiency']:.2f}"]
        for name, s in scores["splits"].items()
    ]
    rows += [["**total**", "", f"{scores['total']:.1%}", ""]] if scores["total"] is not None else []
    return _table(_SCORES, rows)


def _return(split: Mapping[str, Any]) -> str:
    """Among several tasks, some may have a success too."""
    return f"{split['return']:.4g}" + (f" (success {split['success']:.0%})" if "success" in split else "")
