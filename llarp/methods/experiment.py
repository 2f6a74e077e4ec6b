"""A method's run: a folder whose finished parts are kept, its metrics, and its evaluations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from language_rearrangement import MAX_STEPS
from language_rearrangement.envs import RearrangementVectorEnv
from llarp.common.devices import announcement, choose_device, choose_reading_dtype, precision_of
from llarp.common.ranks import Ranks
from llarp.config.settings import EvalSettings
from llarp.evaluation import results
from llarp.evaluation.agents import Agent
from llarp.evaluation.evaluate import evaluate
from llarp.evaluation.sources import Source
from llarp.evaluation.spec import AgentSpec
from llarp.methods import tables
from llarp.methods.settings import MethodSettings
from llarp.models.identity import identify_one
from llarp.models.loading import load_tokenizer
from llarp.models.random_weights import is_random
from llarp.storage import numbered, upgrade
from llarp.training.run_folder import RunFolder
from llarp.training.wandb_process import Watcher
from llarp_base import storage
from llarp_base.errors import InputError

FORMAT_VERSION = 1
_FREE = "device", "run.only", "wandb.", "agent.endpoint", "agent.timeout", "agent.retries"
_TABLES = "tables.json", "tables.md"
Evaluation = tuple[dict[str, Any], list[dict[str, Any]]]
MakeAgent = Callable[[RearrangementVectorEnv], Agent]


class Experiment:
    def __init__(self, folder: RunFolder, console: Console) -> None:
        folder.begin()
        self._folder = folder
        self._logged = len((folder.path / "metrics.jsonl").read_bytes().splitlines())
        self.path = folder.path
        self.console = console
        self._refusal: str | None = None

    def log(self, metrics: Mapping[str, float]) -> None:
        self._logged += 1
        self._folder.log({"steps": self._logged, **metrics})

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` returns, as JSON. It is kept, so that the same command goes on after a stop."""
        if not (self.path / f"{name}.json").exists():
            self._start(name)
        return self._kept(name, compute)

    def rests_on(self, name: str, premise: str) -> None:
        """For what the settings do not tell, and the finished parts must not differ in."""
        if self._kept(f"premises/{name}", lambda: premise) != premise:
            raise InputError(f"{name} is not as it was when {self.path} began. Choose another run.dir.")

    def rests_on_model(self, setting: str, name: str) -> None:
        """Its commit on the Hub, or the digest of its files."""
        if identity := identify_one(name, setting):
            self.rests_on(setting, ", ".join(f"{kind} {value}" for kind, value in identity.items()))

    def rests_on_tokens(self, setting: str, name: str, has_parts: bool) -> None:
        """As `rests_on_model`, for a model whose tokens the finished parts may have had otherwise."""
        is_unrecorded = has_parts and not (self.path / f"premises/{setting}.json").exists()
        if is_unrecorded and not is_random(name) and upgrade.had_other_tokens(load_tokenizer(name, None)):
            self._refusal = (
                f"the finished parts of {self.path} were made with a start token that the tokenizer of "
                f"{name} does not add, so new parts would not compare with them. Choose another run.dir, or "
                "name only finished parts in run.only."
            )
        else:
            self.rests_on_model(setting, name)

    def check_may_add(self) -> None:
        """Before anything is computed that will stand beside the finished parts."""
        if self._refusal:
            raise InputError(self._refusal)

    def _start(self, name: str) -> None:
        self.check_may_add()
        self.console.print(f"Working on {name}.")

    def _kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if not (path := self.path / f"{name}.json").exists():
            storage.make_folder(path.parent)
            storage.write_atomically(
                path, storage.as_json({"format_version": FORMAT_VERSION, "data": compute()})
            )
        return storage.parse_versioned(path.read_bytes(), path, FORMAT_VERSION).get("data")

    def evaluation(
        self,
        name: str,
        settings: EvalSettings,
        make_agent: MakeAgent,
        about: Mapping[str, Any],
        max_steps: int = MAX_STEPS,
        source: Source | None = None,
    ) -> Evaluation:
        """As `llarp eval` scores it, unless that is done. `about` goes into its `results.json`."""
        if not ((out := self.path / name) / "results.json").exists():
            self._start(name)
            settings = replace(settings, policy=name, out=str(out), gif_episodes=0, report_frames=0)
            spec = _Privileged(settings, make_agent, about, max_steps)
            evaluate(settings, Ranks(), Console(quiet=True), spec, source=source)
        return results.read_summary(out), results.read_records(out)

    def write(self, name: str, content: bytes) -> None:
        """What the file held is kept under another name: it may compare other parts, or have been edited."""
        path = self.path / name
        with storage.writing(path):
            earlier = path.read_bytes() if path.exists() else content
        if earlier != content:
            self.console.print(f"The earlier {name} is kept as {numbered.set_aside(path).name}.")
        storage.write_atomically(path, content)

    def conclude(self, found: tables.Tables, notes: Sequence[str]) -> None:
        content = {"format_version": FORMAT_VERSION, "tables": found, "notes": notes}
        self.write("tables.json", (storage.as_json(content, indent=1) + "\n").encode())
        self.write("tables.md", "\n".join([tables.markdown(found), *notes, ""]).encode())
        self.console.print(
            *tables.for_terminal(found), *notes, f"Wrote the results to {self.path}.", sep="\n"
        )


@contextmanager
def begun(settings: MethodSettings, console: Console, *outputs: str) -> Iterator[Experiment]:
    """`outputs` name the files that the method writes beside its tables."""
    with (
        closing(RunFolder(settings, lambda key: not key.startswith(_FREE))) as folder,
        closing(Watcher(folder.path, settings.wandb)) as watcher,
    ):
        folder.check()
        device = choose_device(settings.device)
        console.print(announcement(device, precision_of(choose_reading_dtype(settings.precision, device))))
        _check_outputs(folder.path, [*_TABLES, *outputs])
        experiment = Experiment(folder, console)
        watcher.start()
        yield experiment


def _check_outputs(folder: Path, names: Sequence[str]) -> None:
    """Where no run has begun, these files are somebody else's."""
    has_begun = (folder / "config.yaml").exists()
    for name in names:
        storage.check_replaceable(folder / name, "a result", lambda _: has_begun)


class _Privileged(AgentSpec):
    def __init__(
        self, settings: EvalSettings, make_agent: MakeAgent, about: Mapping[str, Any], max_steps: int
    ) -> None:
        super().__init__(settings)
        self._make_agent = make_agent
        self._about = about
        self._conditions: dict[str, object] = {"privileged": True}
        if max_steps != MAX_STEPS:
            self.limits = {"max_steps": max_steps}
            self._conditions["protocol"] = f"{max_steps} steps"

    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent:
        return self._make_agent(env)

    def describe(self, measure: str) -> dict[str, Any]:
        return super().describe(measure) | self._conditions | dict(self._about)
