"""Does `llarp explain` cite true causes? Each is spoiled by another edit than the one that ranked it.

    python benchmarks/faithfulness.py EVALUATION [policy=FOLDER] [count=10]

    a word       is replaced by one from another instruction       against the instruction's other words
    a step       gets another step's action, frame and readings    against the other earlier steps
    the frames   are black                                         against the steps that do not cite them

It takes the strongest cited cause of each kind, at every step. "Against" is the mean over those others, which
is what one drawn at random would give. Intervals are over the episodes that have both.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from statistics import fmean

import numpy as np

from llarp import Policy
from llarp.config.parsing import explain_settings
from llarp.envs.rearrangement import make_world
from llarp.evaluation.explainer import Explainer
from llarp.evaluation.explanation import Cause, Step, cited, effects, with_word, words_of
from llarp.evaluation.statistics import student_interval
from llarp.evaluation.stored_evaluation import StoredEvaluation

Pair = tuple[str, float, float]
"""A kind of cause, with the effect of spoiling the cited one, and another."""


def of_words(
    policy: Policy, steps: list[Step], causes: list[list[Cause]], spare: list[str], rng: np.random.Generator
) -> Iterator[Pair]:
    text = steps[0].observation["instruction"]
    words = words_of(text)
    foreign = [word for word in spare if word not in words]
    versions = [with_word(steps, text, number, str(rng.choice(foreign))) for number in range(len(words))]
    for its, effect_V in zip(causes, effects(policy, steps, versions).T, strict=True):
        yield from against_others("word", its, effect_V)


def of_steps(
    policy: Policy, steps: list[Step], causes: list[list[Cause]], spare: list[Step], rng: np.random.Generator
) -> Iterator[Pair]:
    versions = []
    for number, step in enumerate(steps[:-1]):
        foreign = [other for other in spare if other.action != step.action]
        other = foreign[rng.integers(len(foreign))]
        other = other.seeing(instruction=step.observation["instruction"], holding=step.observation["holding"])
        versions.append([*steps[:number], other, *steps[number + 1 :]])
    for now, (its, effect_V) in enumerate(zip(causes, effects(policy, steps, versions).T, strict=True)):
        yield from against_others("step", its, effect_V[:now])
        # Always to name the latest step might do as well, so the older ones are also compared apart.
        older = [cause for cause in cited(its) if cause.number < now - 1]
        for _, spoiled, other_effect in against_others("step", older, effect_V[: max(now - 1, 0)]):
            yield "step before the latest", spoiled, other_effect


def of_frames(policy: Policy, steps: list[Step], causes: list[list[Cause]]) -> Iterator[Pair]:
    (effect_T,) = effects(
        policy, steps, [[step.seeing(image=0 * step.observation["image"]) for step in steps]]
    )
    is_cited_T = np.array(list(map(cites_frames, causes)))
    if is_cited_T.any() and not is_cited_T.all():
        yield "frames", effect_T[is_cited_T].mean(), effect_T[~is_cited_T].mean()


def cites_frames(causes: Sequence[Cause]) -> bool:
    return any((cause.kind, cause.name) == ("sense", "frames") for cause in cited(causes))


def against_others(kind: str, causes: Sequence[Cause], effect_V: np.ndarray) -> Iterator[Pair]:
    numbers = [cause.number for cause in cited(causes) if cause.kind == kind]
    if numbers and len(effect_V) > 1:
        yield kind, effect_V[numbers[0]], np.delete(effect_V, numbers[0]).mean()


def with_interval(shares: Sequence[float]) -> str:
    return "{:.0%} ({:.0%} to {:.0%})".format(fmean(shares), *student_interval(shares))


def main(words: Sequence[str]) -> None:
    settings = explain_settings(words)
    stored = StoredEvaluation(settings)
    records = stored.records
    rng = np.random.default_rng(0)
    spare_words = [word for record in records for word in words_of(record["instruction"])]
    by_kind = defaultdict(list)
    looked = []
    with closing(make_world(stored.settings)) as world:
        explainer = Explainer(stored, settings, world)
        policy = explainer.policy
        for index in stored.first_of_each_split(settings.count):
            steps = explainer.replayed(index).steps
            causes = explainer.causes(index, explainer.sense_effects(index))
            looked += map(cites_frames, causes)
            others = rng.integers(len(records), size=2).tolist()
            spare_steps = [step for other in others for step in explainer.replayed(other).steps]
            pairs = [
                *of_words(policy, steps, causes, spare_words, rng),
                *of_steps(policy, steps, causes, spare_steps, rng),
                *of_frames(policy, steps, causes),
            ]
            for kind in {kind for kind, *_ in pairs}:
                by_kind[kind].append(np.mean([pair[1:] for pair in pairs if pair[0] == kind], axis=0))

    print("| Cause | Episodes | The cited one | Another | Difference |\n|---|---|---|---|---|")
    for kind, means in sorted(by_kind.items()):
        spoiled, other = np.transpose(means).tolist()
        figures = map(with_interval, (spoiled, other, np.subtract(spoiled, other).tolist()))
        print(f"| {kind} | {len(means)} | {' | '.join(figures)} |")
    print(f"The frames are cited at {sum(looked)} of {len(looked)} steps.")


if __name__ == "__main__":
    main(sys.argv[1:])
