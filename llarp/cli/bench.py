"""`llarp bench`."""

import dataclasses
import os
import platform
from statistics import harmonic_mean
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from llarp.bench import host, race, worlds
from llarp.common.devices import choose_device
from llarp.config.settings import BenchSettings
from llarp.envs.rearrangement import make_world
from llarp_base import storage
from llarp_base.errors import InputError
from llarp_base.storage import user_path

FORMAT_VERSION = 2


def run(settings: BenchSettings, console: Console) -> None:
    out = user_path(settings.out) if settings.out else None
    if out and out.is_dir():
        raise InputError(f"out must name a file, and {out} is a folder.")
    if out:
        storage.check_replaceable(
            out, "a benchmark", lambda path: storage.has_keys(path.read_bytes(), "machine")
        )
    device = choose_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    figures = {"train": _training, "sim": _worlds, "host": _host, "words": _words}[settings.what](
        settings, console
    )
    machine = {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    if out:
        content = {"format_version": FORMAT_VERSION, **figures, "machine": machine}
        storage.make_folder(out.parent)
        storage.write_atomically(
            out, storage.as_json(content | {"settings": dataclasses.asdict(settings)}, indent=1)
        )
        console.print(f"Wrote {out}.")


def _training(settings: BenchSettings, console: Console) -> dict[str, Any]:
    figures = _rates(race.against_reference(settings), console)
    return figures | {f"speedup_{kind}": rates["baseline"]["speedup"] for kind, rates in figures.items()}


def _words(settings: BenchSettings, console: Console) -> dict[str, Any]:
    return _rates(race.against_generate(settings), console)


def _rates(races: dict[str, race.Turns], console: Console) -> dict[str, Any]:
    """A contestant's `speedup` is how many times as fast as it the first one is."""
    figures: dict[str, Any] = {kind: {} for kind in races}
    table = Table("episodes", "trainer", "steps a second", "the first is times as fast", box=box.SIMPLE)
    for kind, by_contestant in races.items():
        firsts = next(iter(by_contestant.values()))
        for name, turns in by_contestant.items():
            speedup = _rate(*firsts) / _rate(*turns)
            by_turn = [_rate(first) / _rate(turn) for first, turn in zip(firsts, turns, strict=True)]
            figures[kind][name] = {
                "steps": sum(turn.steps for turn in turns),
                "steps_per_second": _rate(*turns),
                "speedup": speedup,
                "speedup_by_turn": by_turn,
            }
            ratio = "" if turns is firsts else f"{speedup:.2f} ({min(by_turn):.2f} to {max(by_turn):.2f})"
            table.add_row(kind.removesuffix("_episodes"), name, f"{_rate(*turns):.1f}", ratio)
    console.print(table)
    return figures


def _rate(*turns: race.Turn) -> float:
    return sum(turn.steps for turn in turns) / sum(turn.seconds for turn in turns)


def _host(settings: BenchSettings, console: Console) -> dict[str, Any]:
    if settings.env:
        raise InputError("the host's benchmark plays Language Rearrangement. Leave out env.")
    threads = torch.get_num_threads()
    # With more, torch would hand a part of the work to threads that are not timed.
    torch.set_num_threads(1)
    try:
        figures = host.microseconds_per_step(settings)
    finally:
        torch.set_num_threads(threads)
    table = Table("phase", "microseconds a step", box=box.SIMPLE)
    for phase, spent in (*figures["by_phase"].items(), ("all", figures["host_microseconds_per_step"])):
        table.add_row(phase, f"{spent:.1f}")
    table.add_row("on other threads", f"{figures['other_threads_microseconds_per_step']:.1f}")
    console.print(table)
    return figures


def _worlds(settings: BenchSettings, console: Console) -> dict[str, Any]:
    """Habitat is measured if it is there. `world=habitat` insists on it."""
    figures: dict[str, Any] = {"image_size": worlds.IMAGE_SIZE}
    for name in ("builtin", "habitat"):
        try:
            world = make_world(dataclasses.replace(settings, world=name))
        except InputError as error:
            if settings.world == name:
                raise
            console.print(f"{name}: not measured. {error}")
            figures[name] = None
            continue
        rates = worlds.steps_per_second(world, settings.ppo.num_envs, settings.repeats)
        figures[name] = {"world": world.name, "steps_per_second": harmonic_mean(rates), "by_repeat": rates}
        console.print(
            f"{world.name}: {harmonic_mean(rates):.0f} steps/s ({min(rates):.0f} to {max(rates):.0f})"
        )
    speeds = [figures[name]["steps_per_second"] for name in ("builtin", "habitat") if figures[name]]
    return figures | {"builtin_over_habitat": speeds[0] / speeds[1] if len(speeds) == 2 else None}
