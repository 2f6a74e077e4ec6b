"""A command's settings. Words override `config=FILE`, which overrides `preset=NAME`."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from language_rearrangement.catalogue import MAX_STEPS
from llarp.config import forms, implied, plugins, presets, schema, words
from llarp.config.settings import (
    BenchSettings,
    DownloadSettings,
    EpisodesSettings,
    EvalSettings,
    ImportSettings,
    MachineSettings,
    PlaySettings,
    RecordSettings,
    ReplaySettings,
    ReportSettings,
    TrainSettings,
)
from llarp.config.words import Flat, Given
from llarp.storage import saved_policy, upgrade
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_NUMERICS = "policy.preprocessing", "policy.int8_prefill", "policy.int8_steps", "policy.tied.most_sightings"
_NORMALISES = "ppo.normalise_returns"
KEPT_ON_RESUMING = *_NUMERICS, "policy.adapter", _NORMALISES
"""Their defaults differ between releases, so they may come from the run's folder."""
_CHECKPOINTS = "checkpoints/update-*.safetensors"
_BACKBONES = ("language", "layers", "step_layers", "pretrained", "vision")
_HOST_BENCH: Flat = {
    "device": "cpu",
    "task.pool": None,
    "policy.language": "random:1x8x8x1x1",
    "policy.layers": None,
    "policy.step_layers": None,
    "policy.preamble": None,
    "policy.prompt": "{instruction}",
    "policy.reader": None,
    "policy.history": False,
    "policy.validity": False,
    "policy.whereabouts": False,
    "policy.replies": False,
    "policy.trust": False,
    "task.arrangements": 1,
    "policy.vision": "random:test_vit",
    "policy.image_size": 224,
    "policy.adapter_width": 8,
    "policy.head": "flat",
    "policy.head_width": 8,
    "ppo.num_envs": 256,
    "ppo.env_groups": 2,
    "ppo.env_workers": 8,
    "ppo.minibatches": 4,
}
"""A GPU's set-up for the paper's architecture, with models too small to count."""
_Machine = TypeVar("_Machine", bound=MachineSettings)
_Training = TypeVar("_Training", bound=TrainSettings)


def train_settings(given: Given) -> TrainSettings:
    preset, chosen = _preset_and_the_rest(given)
    return _training(TrainSettings, presets.read(preset), chosen, f"runs/{words.text_of(preset)}")


def bench_settings(given: Sequence[str]) -> BenchSettings:
    typed = words.bare_as("what", given)
    preset, chosen = _preset_and_the_rest(typed, "words" if "what=words" in typed else presets.DEFAULT)
    is_host = words.text_of(chosen.get("what")) == "host"
    # A rollout as long as an episode, as in the paper: a shorter one would add to the baseline's padding.
    rollout = {"ppo.rollout_steps": MAX_STEPS}
    base = words.overlaid(presets.read(preset), _HOST_BENCH if is_host else {}, rollout)
    return _training(BenchSettings, base, chosen, "runs/bench")


def stored_train_settings(stored: Mapping[str, object]) -> TrainSettings:
    """Those of a run's checkpoint or config.yaml, of any release. Nothing is imported for them."""
    settings = schema.build(TrainSettings, upgrade.run_settings(stored))
    with suppress(InputError):  # A plug-in that is not here keeps its settings as they were written.
        _complete(settings)
    return settings


def eval_settings(given: Given) -> EvalSettings:
    return _after_imports(EvalSettings, words.with_config_file(given))


def record_settings(given: Given) -> RecordSettings:
    return _after_imports(RecordSettings, words.with_config_file(given))


def episodes_settings(given: Sequence[str]) -> EpisodesSettings:
    return schema.build(EpisodesSettings, words.with_config_file(given))


def play_settings(given: Sequence[str]) -> PlaySettings:
    named, bare = words.apart(given)
    if bare:
        named.append(f"instruction={' '.join(bare)}")
    return _after_imports(PlaySettings, words.with_config_file(named))


def report_settings(given: Sequence[str]) -> ReportSettings:
    named = [word for word in words.apart(given)[0] if not _names_folders(word)]
    bare = [word for word in given if word not in named]
    settings = schema.build(ReportSettings, words.with_config_file(named))
    settings.runs = [*(settings.runs or ()), *bare] or None
    return settings


def replay_settings(given: Sequence[str]) -> ReplaySettings:
    named = [word for word in words.apart(given)[0] if not os.path.isdir(word)]
    bare = [word for word in given if word not in named]
    if len(bare) > 2:
        raise InputError("give one evaluation and one episode, such as: llarp replay runs/llarp context/0/3")
    named += [f"{key}={word}" for key, word in zip(("evaluation", "episode"), bare, strict=False)]
    return _after_imports(ReplaySettings, words.with_config_file(named))


def download_settings(given: Sequence[str]) -> DownloadSettings:
    return schema.build(DownloadSettings, words.with_config_file(given))


def _preset_and_the_rest(given: Given, default: str = presets.DEFAULT) -> tuple[object, Flat]:
    file, typed = words.layers(given)
    if words.is_whole(file):
        file = upgrade.run_settings(file)
    chosen = words.overlaid(file, typed)
    return chosen.pop("preset", default), chosen


def _training(kind: type[_Training], base: Flat, chosen: Flat, default_folder: str) -> _Training:
    base = _with_envs_joined(base)
    chosen = _with_envs_joined(chosen)
    settings = _after_imports(kind, words.overlaid(base, chosen))
    # Before a saved policy's settings come in: only what the user has named may be imported.
    named = settings.policy.adapter, settings.policy.head, *(settings.policy.extensions or ())
    plugins.import_modules(plugins.modules_of([*named, settings.algorithm]))
    folder = settings.run.dir or words.sweep_folder() or default_folder
    saved = user_path(folder) / "policy", *sorted(user_path(folder).glob(_CHECKPOINTS), reverse=True)
    own = next(filter(None, map(_settings_in, saved)), {})

    def with_more(more: Flat) -> _Training:
        nonlocal base
        base = words.overlaid(base, more)
        return schema.build(kind, words.overlaid(base, chosen)) if more else settings

    seen = implied.glance_at(settings)
    settings = with_more(implied.by_the_environment(settings, seen))
    if settings.run.start_from:
        # With a policy of its own, a run resumes even if what it started from is gone.
        inherited = own or _settings_in(settings.run.start_from)
        settings = with_more(inherited)
        _check_backbones(settings, inherited)
        settings = with_more(implied.for_a_saved_policy(settings, seen))
    settings = with_more(implied.by_the_actions(settings, seen))
    settings = with_more(next(filter(None, map(_rewards_in, saved)), implied.by_the_tasks(settings)))
    if not settings.run.start_from:
        settings = with_more(implied.by_the_parts(settings))
        settings = with_more(_by_the_run_so_far(own, settings))
    settings.run.dir = folder
    _complete(settings)
    return settings


def _by_the_run_so_far(own: Flat, settings: TrainSettings) -> Flat:
    """`own` are the settings of the policy in the run's folder."""
    found: Flat = {key: own[key] for key in _NUMERICS if own}
    if settings.env and settings.policy.chosen_adapter == "none" and own.get("policy.adapter") != "auto":
        # Validity shows the frame only where skills fail, and in another environment none may.
        found["policy.adapter"] = "mlp"
    return found


def _after_imports(kind: type[_Machine], given: Flat) -> _Machine:
    """The modules come first, since they may register what other settings name."""
    plugins.import_modules(schema.build(ImportSettings, {"imports": given.get("imports")}).imports or ())
    return schema.build(kind, _with_envs_joined(given))


def _with_envs_joined(given: Flat) -> Flat:
    """`env=[A,B]` is kept as the text `A,B`."""
    names = forms.listed(given.get("env"), "env")
    return given | {"env": ",".join(names)} if names else given


def _complete(settings: TrainSettings) -> None:
    settings.policy = settings.policy.completed()
    settings.algorithm_settings = plugins.OBJECTIVES.own_settings(
        settings.algorithm, settings.algorithm_settings, "algorithm_settings"
    )


def _settings_in(policy: str | Path) -> Flat:
    """Only the first rank need have it. That one says what is wrong, when it loads the weights."""
    with suppress(InputError):
        return words.dotted(saved_policy.read(policy).settings, "policy.")
    return {}


def _rewards_in(policy: Path) -> Flat:
    """A run's critic has learned on one scale, so the run keeps that."""
    with suppress(InputError, IndexError):
        stages = saved_policy.read(policy).history[-1].get("settings") or ()
        return {_NORMALISES: ChainMap(*reversed(stages)).get(_NORMALISES, False)}
    return {}


def _check_backbones(settings: TrainSettings, inherited: Flat) -> None:
    start = settings.run.start_from
    for name in _BACKBONES:
        given = getattr(settings.policy, name)
        # A local backbone is saved with its absolute path.
        if inherited.get(f"policy.{name}", given) not in (given, os.path.abspath(str(given))):
            raise InputError(f"the policy in {start} was trained with another policy.{name}. Leave it so.")


def _names_folders(word: str) -> bool:
    """A sweep's folders are often named after a setting, such as `lr=0.001`."""
    if word.partition("=")[0] in ("config", *schema.fields(ReportSettings)):
        return False
    return any(os.path.isdir(",".join(word.split(",")[:parts])) for parts in range(1, word.count(",") + 2))
