"""`llarp doctor`."""

import dataclasses
import platform
import tempfile
from collections.abc import Callable
from contextlib import closing
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from rich.console import Console

from language_rearrangement import InputError, evaluation_episodes
from language_rearrangement.envs import RearrangementEnv
from language_rearrangement.storage import user_path
from language_rearrangement.worlds.habitat import WorkerError, installation
from language_rearrangement.worlds.habitat.export import export_apartments
from llarp.environments import make_world
from llarp.gymnasium_envs import GymnasiumBatch
from llarp.settings import TrainSettings


def run(settings: TrainSettings, console: Console) -> int:
    """Returns 1 if anything that these settings need is wrong."""
    in_habitat = settings.world == "habitat"
    checks: list[tuple[str, Callable[[TrainSettings], str], bool]] = [
        ("Packages", _packages, True),
        ("GPUs", _gpus, True),
        ("Language model", _language_model, True),
        ("Vision model", _vision_model, True),
        ("Episodes", _episodes, True),
        ("Habitat's interpreter", _habitat_python, in_habitat),
        ("Habitat's rendering (EGL)", _habitat_rendering, in_habitat),
        ("Habitat's assets", _habitat_assets, in_habitat),
    ]
    failed = False
    for name, check, needed in checks:
        try:
            verdict, style, finding = "ok", "green", check(settings)
        except InputError as error:
            verdict, style, finding = *(("FAILED", "red") if needed else ("unused", "yellow")), str(error)
            failed |= needed
        console.print(f"{verdict:<7}", style=style, end="")
        console.print(f"{name}: {finding}")
    return int(failed)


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

    from llarp.devices import choose_device

    device = choose_device(settings.device)
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    if listed := ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards):
        return f"{listed}; training runs on {device}"
    cause = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
    return f"none, so training runs on the CPU. If you have one, {cause}."


def _language_model(settings: TrainSettings) -> str:
    from llarp.policy.backbones import language_config
    from llarp.policy.language import Language
    from llarp.policy.lstm import language_kind

    policy = settings.policy
    found = f"{policy.language}, a T5 encoder"
    if policy.core != "lstm" or language_kind(policy.language) is Language:
        config = language_config(policy.language, policy.layers)
        found = f"{policy.language}, {config.num_hidden_layers} layers of width {config.hidden_size}"
    if policy.reader:
        language_config(policy.reader, None, "policy.reader")
    return f"{found}; reader: {policy.reader or 'none'}"


def _vision_model(settings: TrainSettings) -> str:
    import torch

    from llarp.policy.vision import Vision

    return f"{settings.policy.vision}, {Vision(settings.policy, torch.float32).shape[-1]} features"


def _episodes(settings: TrainSettings) -> str:
    if settings.env:
        GymnasiumBatch(settings.env, 1, image_size=1).close()
        return settings.env
    if settings.episodes and not user_path(settings.episodes).exists():
        raise InputError(
            f"there is no {settings.episodes}. Give episodes=FILE, or episodes=null to generate them."
        )
    return settings.episodes or "generated"


def _habitat_python(settings: TrainSettings) -> str:
    return "{}, Python {}".format(*installation.find_python(settings.habitat.python))


def _habitat_rendering(settings: TrainSettings) -> str:
    """Draws a scene of our own, so that missing assets cannot be the cause of a failure."""
    try:
        installation.find_python(settings.habitat.python)
    except InputError:
        raise InputError("not tried, for want of the interpreter.") from None
    (episode,) = evaluation_episodes("train", 1)
    assert episode.apartment is not None
    with tempfile.TemporaryDirectory() as folder:
        export_apartments({episode.scene: episode.apartment}, Path(folder))
        habitat = dataclasses.replace(settings.habitat, data=folder, restarts=0)
        world = make_world(dataclasses.replace(settings, world="habitat", habitat=habitat))
        try:
            with closing(RearrangementEnv(episodes=[episode], world=world, image_size=64)) as env:
                frame = env.reset(seed=0)[0]["image"]
        except WorkerError as error:
            raise InputError(
                "Habitat could not draw. Install EGL (NVIDIA's driver, or Mesa's libegl1), use a headless "
                f"habitat-sim built with Bullet, and set habitat.gpu=-1 if there is no CUDA device.\n{error}"
            ) from error
    if not frame.any():
        raise InputError("Habitat drew a black frame. Check the EGL driver, and habitat.gpu.")
    return "drew a frame"


def _habitat_assets(settings: TrainSettings) -> str:
    assets = installation.Assets(settings.habitat.data)
    kind = "stand-in" if assets.stand_ins else "ReplicaCAD"
    return f"{len(assets.scene_names())} {kind} scenes in {assets.folder}"
