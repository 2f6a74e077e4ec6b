"""`llarp doctor`."""

import dataclasses
import platform
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from packaging.requirements import Requirement
from rich.console import Console

from language_rearrangement import Episode, evaluation_episodes, read_episodes
from language_rearrangement.envs import RearrangementEnv
from language_rearrangement.episodes.download import published_evaluation_files
from language_rearrangement.worlds import World
from language_rearrangement.worlds.habitat import WorkerError, installation
from language_rearrangement.worlds.habitat.export import export_apartments
from llarp.common.interface import Interface
from llarp.config.settings import DownloadSettings, TrainSettings
from llarp.envs.contract import Findings, examine, together
from llarp.envs.making import names_in
from llarp.envs.rearrangement import make_world
from llarp.models.settings import OWN
from llarp_base.errors import InputError
from llarp_base.storage import user_path

if TYPE_CHECKING:
    from llarp.models.frame_encoder import FrameEncoder


class _Check(NamedTuple):
    name: str
    finding: Callable[[TrainSettings], str]
    is_needed: bool = True
    rests_on: Sequence["_Check"] = ()
    """If one of these fails, it is not tried, since it would only say the same again."""


def run(settings: TrainSettings, console: Console) -> int:
    """Returns 1 if anything that these settings need is wrong."""
    in_habitat = settings.world == "habitat"
    examined: list[Findings] = []
    encoders: list[FrameEncoder] = []
    basics = [
        _Check("GPUs", _gpus),
        _Check("Language model", _language_model),
        _Check("Vision model", partial(_vision_model, encoders)),
    ]
    episodes = _Check("Episodes", partial(_episodes, examined))
    interpreter = _Check("Habitat's interpreter", _habitat_python, in_habitat)
    checks = [
        _Check("Packages", _packages),
        *basics,
        episodes,
        _Check(
            "Memory",
            partial(_memory, examined, encoders),
            rests_on=[*basics, episodes] if settings.env else basics,
        ),
        interpreter,
        _Check("Habitat's rendering (EGL)", _habitat_rendering, in_habitat, rests_on=[interpreter]),
        _Check("Habitat's assets", _habitat_assets, in_habitat),
    ]
    failed: list[_Check] = []
    for check in checks:
        lacking = [other.name for other in check.rests_on if other in failed]
        if lacking:
            console.print(f"-      {check.name}: not tried. See {lacking[0]}.")
            continue
        try:
            finding = check.finding(settings)
            console.print("ok     ", style="green", end="")
        except InputError as error:
            finding = str(error)
            failed.append(check)
            verdict, style = ("FAILED ", "red") if check.is_needed else ("unused ", "yellow")
            console.print(verdict, style=style, end="")
        console.print(f"{check.name}: {finding}")
    return int(any(check.is_needed for check in failed))


def _packages(_: TrainSettings) -> str:
    for requirement in map(Requirement, metadata.requires("llarp") or ()):
        if requirement.marker is None:
            found = next(iter(metadata.distributions(name=requirement.name)), None)
            if found is None or not requirement.specifier.contains(found.version, prereleases=True):
                have = found.version if found else "none"
                raise InputError(
                    f"{requirement} is needed, and {have} is here. Run: pip install '{requirement}'"
                )
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "timm", "numba"))
    return f"Python {platform.python_version()}, {', '.join(versions)}"


def _gpus(settings: TrainSettings) -> str:
    import torch

    from llarp.common.devices import choose_device, why_no_gpu

    device = choose_device(settings.device)
    cards = map(
        torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available())
    )
    if listed := ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards):
        return f"{listed}; training runs on {device}"
    return f"none, so training runs on the CPU. If you have one, {why_no_gpu()}."


def _language_model(settings: TrainSettings) -> str:
    from llarp.models.loading import is_t5, language_config

    policy = settings.policy
    policy.check()
    if policy.core == "lstm" and is_t5(policy.language):
        found = f"{policy.language}, a T5 encoder"
    else:
        config = language_config(policy.language, policy.layers).get_text_config()
        found = f"{policy.language}, {config.num_hidden_layers} layers of width {config.hidden_size}"
    for key, name in policy.language_models().items():
        if name and key != "language":
            language_config(name, None, f"policy.{key}")
            found += f"; {key}: {name}"
    return found


def _vision_model(encoders: list["FrameEncoder"], settings: TrainSettings) -> str:
    """Adds the encoder to `encoders`, unless it is a part of the language model."""
    import torch

    from llarp.models.vision import Vision
    from llarp.models.vlm import Vlm
    from llarp.policy.backbones import vision_output

    if settings.policy.vision == OWN:
        vlm = Vlm(settings.policy.language, None, settings.policy.image_size)
        return f"that of {vlm.name}, {vlm.tokens_a_side**2} tokens a frame"
    policy = settings.policy.chosen_for(Interface())
    vision = Vision(policy, torch.float32, vision_output(policy, policy.additions(Interface())))
    encoders.append(vision)
    return f"{settings.policy.vision}, {vision.shape[-1]} features"


def _episodes(examined: list[Findings], settings: TrainSettings) -> str:
    """Adds what it finds of each `env` to `examined`."""
    if settings.env:
        examined += [examine(name, settings.env_kwargs) for name in names_in(settings.env)]
        return " ".join(together(examined).notes) or settings.env
    if settings.episodes and not user_path(settings.episodes).exists():
        raise InputError(
            f"there is no {settings.episodes}. Give episodes=FILE, or episodes=null to generate them."
        )
    return settings.episodes or "generated"


def _memory(examined: list[Findings], encoders: list["FrameEncoder"], settings: TrainSettings) -> str:
    import torch

    from llarp.models.identity import identify
    from llarp.training import footprint

    # A sharded model is taken to lie on all of this machine's cards.
    size = footprint.check_weights(settings, identify(settings.policy), max(torch.cuda.device_count(), 1))
    translation = examined[0].translation if examined else None
    interface = translation.interface if translation else Interface()
    size += sum(footprint.check_rollout(settings, encoder, interface.cameras) for encoder in encoders)
    return f"a rank's language model and rollout take {size / 2**30:,.1f} GiB, and learning takes more"


def _habitat_python(settings: TrainSettings) -> str:
    return "{}, Python {}".format(*installation.find_python(settings.habitat.python))


def _habitat_rendering(settings: TrainSettings) -> str:
    """Draws a scene of our own, so that missing assets cannot be the cause of a failure."""
    (episode,) = evaluation_episodes("train", 1)
    assert episode.apartment is not None
    with tempfile.TemporaryDirectory() as folder:
        export_apartments({episode.scene: episode.apartment}, data := Path(folder, "data"))
        try:
            with closing(_fresh_habitat(settings, data, Path(folder))) as world:
                _look(world, episode)
        except WorkerError as error:
            raise InputError(
                "Habitat could not draw. Install EGL (NVIDIA's driver, or Mesa's libegl1), use a headless "
                f"habitat-sim built with Bullet, and set habitat.gpu=-1 if there is no CUDA device.\n{error}"
            ) from error
    return "drew a frame"


def _habitat_assets(settings: TrainSettings) -> str:
    assets = installation.Assets(settings.habitat.data)
    kind = "stand-in" if assets.stand_ins else "ReplicaCAD"
    found = f"{len(assets.scene_names())} {kind} scenes in {assets.folder}"
    if settings.world != "habitat":
        return found
    with tempfile.TemporaryDirectory() as cache:
        try:
            with closing(_fresh_habitat(settings, assets.folder, Path(cache))) as world:
                episode, what = _sample_episode(settings, assets, world)
                _look(world, episode)
        except WorkerError as error:
            raise InputError(f"Habitat could not load a scene from {assets.folder}.\n{error}") from error
    return f"{found}; loaded {installation.scene_name(episode.scene)} with {what}"


def _sample_episode(
    settings: TrainSettings, assets: installation.Assets, world: World
) -> tuple[Episode, str]:
    """An official one if there is a file of them near, and what to call it."""
    given = user_path(settings.episodes or DownloadSettings().out)
    for folder in () if assets.stand_ins else (given, given.parent, assets.folder / "datasets"):
        if files := published_evaluation_files(folder):
            return read_episodes(files[0])[0], f"an official episode of {files[0]}"
    advice = "" if assets.stand_ins else " (`llarp download` gets the official ones)"
    return evaluation_episodes("train", 1, scenes=world.scenes())[0], f"a generated episode{advice}"


def _fresh_habitat(settings: TrainSettings, data: Path, cache: Path) -> World:
    """With a cache of its own it trusts no earlier survey, and leaves nothing behind."""
    habitat = dataclasses.replace(settings.habitat, data=str(data), workers=1, restarts=0)
    return make_world(dataclasses.replace(settings, world="habitat", habitat=habitat), cache)


def _look(world: World, episode: Episode) -> None:
    env = RearrangementEnv(episodes=[episode], world=world, image_size=64)
    if not env.reset(seed=0)[0]["image"].any():
        raise InputError("Habitat drew a black frame. Check the EGL driver, and habitat.gpu.")
