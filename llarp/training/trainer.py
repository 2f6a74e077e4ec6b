"""A training run, from its start or its last checkpoint to its end:

    until run.total_steps:
        collect a rollout, and learn from it        Learner.iterate
        keep the policy, and validate, if it is time
        call the callbacks, and log the metrics
        save a checkpoint, if it is time

Every rank runs all of this, and rank 0 alone touches the folder.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from llarp.common.devices import announcement
from llarp.common.memory import sparing_what_is_loaded
from llarp.common.ranks import Ranks
from llarp.config import schema
from llarp.config.settings import TrainSettings
from llarp.envs.protocol import Env, Normalising, interface_of
from llarp.models.identity import local_digests
from llarp.policy.policy import Policy
from llarp.storage import saved_policy, upgrade
from llarp.storage.checkpoint_format import Checkpoint, decode
from llarp.training import checkpoints, first_policy, trained_under
from llarp.training.announcing import what_runs
from llarp.training.judge.prompt import prompt_digest
from llarp.training.learner import Learner
from llarp.training.metrics import Metrics, progress_display
from llarp.training.signals import noting_signals
from llarp.training.training_folder import TrainingFolder
from llarp_base.errors import InputError

BY_CALLBACK = -1
Callback = Callable[[Policy, Metrics], object]


class Hooks(NamedTuple):
    instructions: Callable[[], Iterable[str]]
    """Those that training will meet, for the policy to prepare for."""
    trained_on: dict[str, Any]
    """What the policy's history should say of this run's episodes."""
    begun: Callable[[], None]
    """Called on rank 0, once the run's folder is ready."""
    validate: Callable[[Policy, int], Metrics]
    """Called on every rank, with the steps so far."""
    callbacks: Sequence[Callback] = ()
    """Called on every rank after each update, before its metrics are logged. True stops the run."""
    digests: Callable[[], dict[str, str]] = dict
    """One for each setting that names files to learn from."""
    validation_instructions: Sequence[str] = ()


class Trainer:
    def __init__(
        self,
        settings: TrainSettings,
        envs: Sequence[Env],
        hooks: Hooks,
        folder: TrainingFolder,
        ranks: Ranks,
        console: Console,
        demonstrations: Env | None = None,
    ) -> None:
        """Checks that the folder's run can go on, and takes it up, or else begins a new one."""
        if settings.shard and settings.compile:
            raise InputError("a sharded model cannot be compiled. Leave out shard or compile.")
        # In place, so that the folder records what `auto` came to.
        settings.policy = settings.policy.chosen_for(interface_of(envs[0]))
        self._settings = settings
        self._hooks = hooks
        self._folder = folder
        self._ranks = ranks
        self._console = console
        self._digests: dict[str, str] = json.loads(ranks.on_first(self._digests_as_json))
        checkpoint = self._newest_checkpoint()
        self._check_ranks_agree()

        earlier = folder.policy if folder.policy.exists() else settings.run.start_from
        backbones = first_policy.backbones(settings, self._digests, checkpoint, ranks)
        self.policy = first_policy.untrained(settings, envs[0], earlier, ranks, backbones, bool(checkpoint))
        self.policy.name_or_path = str(folder.path)
        console.print(announcement(self.policy.device, self.policy.language.precision))
        console.print(what_runs(settings, self.policy), markup=False)
        self._learner = Learner(settings, self.policy, envs, ranks, demonstrations=demonstrations)
        self._normalising = [env for env in envs if isinstance(env, Normalising) and env.statistics()]
        self._earlier_runs: list[dict[str, Any]] = []
        self._stages: list[trained_under.Stage] = []
        self._unvalidated: Metrics | None = None
        """The latest update's metrics, while its validation is still to be done."""
        if checkpoint:
            self._resume(checkpoint)
        else:
            self._begin()
        ranks.on_first(hooks.begun)

    @sparing_what_is_loaded()
    def train(self) -> int:
        """Returns what stopped it before `run.total_steps`: a signal's number, `BY_CALLBACK`, or else 0."""
        run = self._settings.run
        progress = self._learner.progress
        envs = self._settings.ppo.num_envs * self._ranks.size
        with noting_signals() as requests, progress_display(self._console, run.total_steps, envs) as show:
            stop = False
            if self._unvalidated:
                self._console.print(
                    "The run ended while validating, so that is done again. run.validate_every=0 skips it."
                )
                stop = self._conclude_update(self._unvalidated, requests, show, must_save=True)

            while progress.steps < run.total_steps and not stop:
                before = progress.steps
                metrics = self._learner.iterate()
                self._record_settings(since=before)
                self._record_history()
                self.policy.scores = None

                if _passes(run.keep_every, before, progress.steps):
                    self._save_policy(self._folder.kept_policy(progress.steps))
                validates = _passes(run.validate_every, before, progress.steps)
                if validates:
                    self._unvalidated = metrics
                    self._save_checkpoint()
                stop = self._conclude_update(metrics, requests, show, must_save=validates)
        return self._cause_to_stop(requests)

    def _conclude_update(
        self, metrics: Metrics, requests: list[int], show: Callable[[Metrics], None], must_save: bool
    ) -> bool:
        """Validate, call back, log and save. Returns whether to stop, which it does only once saved."""
        run = self._settings.run
        progress = self._learner.progress
        if self._unvalidated and run.validate_every:
            # What the cache holds decides the last bits of training, so validating must not change it.
            with self.policy.language.cache.left_as_it_is():
                metrics |= self._hooks.validate(self.policy, progress.steps)
        self._unvalidated = None

        answers = [_plain(callback(self.policy, metrics)) for callback in self._hooks.callbacks]
        if any(answer is True for answer in answers):
            requests.append(BY_CALLBACK)
        metrics |= {name: _plain(value) for name, value in metrics.items()}
        if self._ranks.rank == 0:
            self._folder.log(metrics)
            show(metrics)

        is_due = progress.updates % run.checkpoint_every == 0 or progress.steps >= run.total_steps
        if not (must_save or is_due or self._cause_to_stop(requests)):
            return False
        self._save_checkpoint()
        # A signal may have come while it saved.
        return bool(self._cause_to_stop(requests))

    def _cause_to_stop(self, requests: list[int]) -> int:
        """That of any rank, or 0."""
        return max((cause for theirs in self._ranks.gather(requests) for cause in theirs), default=0)

    def _begin(self) -> None:
        start_from = self._settings.run.start_from
        self._earlier_runs = first_policy.take_first_weights(
            self.policy, start_from, self._ranks, self._console
        )
        self._prepare()
        for env in self._normalising:
            env.use_statistics(self._ranks.gather(self.policy.env_statistics)[0])
        self._learner.begin()
        self._ranks.on_first(lambda: self._folder.begin(updates=0))
        for change in self._folder.changes:
            self._console.print(change)
        self._record_history()

    def _resume(self, checkpoint: Checkpoint) -> None:
        self._earlier_runs = checkpoint.state["earlier_runs"]
        so_far = self._ranks.gather(self._folder.settings_so_far)[0]
        (latest,) = trained_under.extended([], 0, so_far, ranks=len(checkpoint.state["ranks"]))
        self._stages = upgrade.stages(checkpoint.state["stages"], latest)
        self._unvalidated = checkpoint.state["unvalidated"]
        self._prepare()
        for env in self._normalising:
            # For environments that begin anew, because their number has changed.
            env.use_statistics(checkpoint.state["policy"]["env_statistics"])
        self._learner.restore(checkpoint)
        progress = self._learner.progress
        logged_updates = progress.updates - 1 if self._unvalidated else progress.updates
        self._ranks.on_first(lambda: self._folder.begin(logged_updates))

        self._console.print(f"Resuming {self._folder.path} from step {progress.steps:,}.")
        for change in self._folder.changes:
            self._console.print(f"  {change}")
        self._ranks.on_first(self._warn_of_a_jump)
        self._record_history()
        # The run may have been killed between writing a checkpoint and writing its policy.
        self._ranks.on_first(self._take_scores)
        self._save_policy(self._folder.policy)
        self._ranks.on_first(self._keep_finished_policy)

    def _keep_finished_policy(self) -> None:
        if self._folder.trains_past_its_end:
            kept = self._folder.kept_policy(self._learner.progress.steps)
            self.policy.save_pretrained(kept)
            self._console.print(f"  the policy so far is kept in {kept}")

    def _prepare(self) -> None:
        hooks = self._hooks
        start = self._ranks.rank / self._ranks.size
        self.policy.prepare(hooks.instructions, self._console, start, hooks.validation_instructions)

    def _check_ranks_agree(self) -> None:
        """These come from the run's folder, which only rank 0 need see."""
        values = schema.values(self._settings)
        first, *others = self._ranks.gather([f"{key}={values[key]}" for key in upgrade.KEPT_ON_RESUMING])
        if any(other != first for other in others):
            raise InputError(f"some ranks cannot see how the run began. Add {' '.join(first)}.")
        if start := self._settings.run.start_from:
            # A local backbone's path is written in full only where the saved policy was read.
            paths = [f"policy.{key}" for key in self._settings.policy.backbones()]
            own = {k: v for k, v in values.items() if k.startswith("policy.") and k not in paths}
            first, *others = self._ranks.gather(own)
            if any(other != first for other in others):
                raise InputError(f"some ranks cannot see the policy in {start}. Copy it to every node.")

    def _digests_as_json(self) -> bytes:
        of_files = local_digests(self._settings.policy) | prompt_digest(self._settings.judge)
        return json.dumps(self._hooks.digests() | of_files).encode()

    def _newest_checkpoint(self) -> Checkpoint | None:
        content = self._ranks.on_first(lambda: checkpoints.newest_whole(self._folder.checkpoints))
        if not content:
            return None
        checkpoint = decode(content)
        self._ranks.on_first(lambda: self._folder.check_resumes(checkpoint.state, self._digests))
        return checkpoint

    def _save_checkpoint(self) -> None:
        checkpoint = self._learner.snapshot()
        checkpoint.state.update(
            earlier_runs=self._earlier_runs,
            stages=self._stages,
            unvalidated=self._unvalidated,
            settings=schema.values(self._settings),
            contents=self._digests,
            policy=self.policy.config(),
        )
        updates = self._learner.progress.updates
        self._ranks.on_first(lambda: checkpoints.save(self._folder.checkpoints, updates, checkpoint))
        self._save_policy(self._folder.policy)

    def _save_policy(self, folder: Path) -> None:
        self._ranks.on_first(lambda: self.policy.save_pretrained(folder))

    def _record_settings(self, since: int) -> None:
        values = schema.values(self._settings)
        self._stages = trained_under.extended(self._stages, since, values, self._ranks.size)

    def _record_history(self) -> None:
        progress = self._learner.progress
        this_run = {
            "seed": self._settings.run.seed,
            "algorithm": " then ".join(progress.algorithms) or self._settings.algorithm,
            "algorithms": dict(progress.algorithms),
            "steps": progress.steps,
            "imitation_steps": progress.imitation_steps,
            "demonstration_steps": progress.demonstration_steps,
            "seconds": progress.seconds,
            **self._hooks.trained_on,
            "episodes_digest": self._digests.get("episodes"),
            "tasks_digest": self._digests.get("tasks"),
            "reward_digest": self._digests.get("reward_file"),
            "settings": self._stages,
        }
        self.policy.history = [*self._earlier_runs, this_run]
        if self._normalising:
            self.policy.env_statistics = self._ranks.gather(self._normalising[0].statistics())[0]

    def _take_scores(self) -> None:
        """A finished run that is started again keeps the scores on its card."""
        with suppress(InputError):
            saved = saved_policy.read(self._folder.policy)
            if [run["steps"] for run in saved.history] == [run["steps"] for run in self.policy.history]:
                self.policy.scores = saved.scores

    def _warn_of_a_jump(self) -> None:
        """Annealing goes by the share of `run.total_steps`, so a longer run takes the rate back up."""
        log = self._folder.read_log()
        before = log[-1].get("learning_rate") if log else None
        share_left = self._learner.share_left
        now = self._settings.ppo.learning_rate * share_left
        goes_on = self._learner.progress.steps < self._settings.run.total_steps
        if goes_on and before and now > before * (1 + 1e-9):
            self._console.print(
                f"Warning: the learning rate rises from {before:.3g} to {now:.3g}, {now / before:.1f} times "
                f"as much. ppo.learning_rate={before / share_left:.3g} would go on from where it was."
            )


def _passes(every: int, before: int, now: int) -> bool:
    return bool(every) and now // every > before // every


def _plain(value: Any) -> Any:
    """NumPy's and torch's scalars as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value
