"""A command's settings. Words override `config=FILE`, which overrides `preset=NAME`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from language_rearrangement.catalogue import MAX_STEPS
from llarp.common.interface import Interface
from llarp.config import forms, plugins, presets, schema, words
from llarp.config.settings import (
    BenchSettings,
    DownloadSettings,
    EpisodesSettings,
    EvalSettings,
    ExplainSettings,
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

_CHECKPOINTS = "checkpoints/update-*.safetensors"
_BACKBONES = ("language", "layers", "step_layers", "pretrained", "vision")
_HOST_BENCH: Flat = {
    "device": "cpu",
    "task.pool": None,
    "policy.language": "random:1x8x8x1x1",
    "policy.layers": None,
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
_Look = Callable[[TrainSettings], Interface]
_Machine = TypeVar("_Machine", bound=MachineSettings)
_Training = TypeVar("_Training", bound=TrainSettings)


def train_settings(given: Given, look: _Look | None = None) -> TrainSettings:
    """It makes no environment. Only with `look` does a preset get its settings for a kind of one."""
    return _training(TrainSettings, given, look=look)


def bench_settings(given: Sequence[str]) -> BenchSettings:
    typed = words.bare_as("what", given)
    usual = "words" if "what=words" in typed else "null" if "what=host" in typed else presets.DEFAULT
    # A rollout as long as an episode, as in the paper: a shorter one would add to the baseline's padding.
    more = (_HOST_BENCH if "what=host" in typed else {}) | {"ppo.rollout_steps": MAX_STEPS}
    return _training(BenchSettings, typed, more | {"run.dir": "runs/bench"}, usual_preset=usual)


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
    return _after_imports(ReplaySettings, _of_a_stored_episode(given))


def explain_settings(given: Sequence[str]) -> ExplainSettings:
    return _after_imports(ExplainSettings, _of_a_stored_episode(given))


def download_settings(given: Sequence[str]) -> DownloadSettings:
    return schema.build(DownloadSettings, words.with_config_file(given))


def _of_a_stored_episode(given: Sequence[str]) -> Flat:
    named = [word for word in words.apart(given)[0] if not os.path.isdir(word)]
    bare = [word for word in given if word not in named]
    if len(bare) > 2:
        raise InputError("give one evaluation and one episode, such as: runs/llarp context/0/3")
    named += [f"{key}={word}" for key, word in zip(("evaluation", "episode"), bare, strict=False)]
    return words.with_config_file(named)


def _training(
    kind: type[_Training],
    given: Given,
    more: Flat | None = None,
    look: _Look | None = None,
    usual_preset: str = presets.DEFAULT,
) -> _Training:
    """Each layer overrides those before it: preset, `more`, the run's own, `config=FILE`, words."""
    file, typed = words.layers(given)
    is_whole = words.is_whole(file)
    chosen = _with_envs_joined(words.overlaid(upgrade.run_settings(file) if is_whole else file, typed))
    preset, usual_folder = _preset(chosen, usual_preset)
    base = words.overlaid(presets.for_interface(preset, None), more or {})
    settings = _after_imports(kind, words.overlaid(base, chosen))
    # Before a saved policy's settings come in: only what the user has named may be imported.
    named = settings.policy.adapter, settings.policy.head, *(settings.policy.extensions or ())
    plugins.import_modules(plugins.modules_of([*named, settings.algorithm]))
    if look and preset != presets.for_interface(preset, None):
        base = words.overlaid(presets.for_interface(preset, look(settings)), more or {})

    folder = settings.run.dir or words.sweep_folder() or usual_folder
    saved = user_path(folder) / "policy", *sorted(user_path(folder).glob(_CHECKPOINTS), reverse=True)
    own = next(filter(None, map(_readable, saved)), None)
    if own and is_whole:
        idle = {key: False for key in upgrade.idle_parts(own.skills, own.interface) if key in file}
        as_it_ran = upgrade.run_settings(file | idle)
        chosen |= {key: as_it_ran[key] for key in {*idle, "policy.adapter"} - typed.keys()}
    # With a policy of its own, a run resumes even if what it started from is gone.
    first = (own or _readable(settings.run.start_from)) if settings.run.start_from else None
    inherited = words.dotted(first.settings, "policy.") if first else {}
    kept = upgrade.kept_on_resuming(own.settings, own.history) if own else {}

    settings = schema.build(kind, words.overlaid(base, inherited, kept, chosen))
    _check_backbones(settings, inherited)
    if (settings.judge.endpoint or settings.judge.prompt) and not settings.judge.model:
        raise InputError("judge.endpoint and judge.prompt need judge.model, the model that is asked.")
    settings.run.dir = folder
    if settings.ppo.normalise_returns is None:
        # Of several, the one that pays most would starve the others.
        settings.ppo.normalise_returns = "," in (settings.env or "")
    _complete(settings)
    return settings


def _preset(chosen: Flat, usual: str) -> tuple[Flat, str]:
    """Takes `preset` out of `chosen`. Returns its settings, and the folder that the run has by default."""
    env = schema.build(MachineSettings, {"env": chosen.get("env")}).env
    if env and "preset" not in chosen:
        return presets.read(presets.DEFAULT_WITH_ENV), "runs/" + re.sub(r"[^\w-]+", "_", env)[:100]
    name = chosen.pop("preset", usual)
    if getattr(name, "value", name) in (None, "null"):
        return {}, "runs/run"
    return presets.read(name), f"runs/{words.text_of(name)}"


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


def _readable(policy: str | Path) -> saved_policy.SavedPolicy | None:
    """Only the first rank need have it. That one says what is wrong, when it loads the weights."""
    with suppress(InputError):
        return saved_policy.read(policy)
    return None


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
