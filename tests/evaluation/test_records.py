"""Results and reports say what happened."""

import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from processes import SMOKE
from tiny import tiny_env, tiny_policy

import llarp as package
from language_rearrangement import AGGREGATES, InputError, evaluation_episodes, training_episodes
from language_rearrangement.episodes.json_lines import write_json_lines
from llarp.evaluation import animation, curve, results
from llarp.evaluation.report import comparison
from llarp.evaluation.seen import overlap
from llarp.evaluation.sources import Source
from llarp.evaluation.training_run import run_around
from llarp.storage import digests, upgrade

PLAIN = "gif_episodes=0", "report_frames=0"
STORED = Path(__file__).parents[1] / "released/v2"
RUN = {"seed": 0, "algorithm": "ppo", "steps": 1000, "imitation_steps": 0, "seconds": 1}
RUN |= {"demonstration_steps": 0, "measure": "auto"}


def evaluation(run=(), **changes):
    summary = results.read_summary(STORED / "benchmark_run") | {"settings": {"policy.head": "tied"}}
    record = {"split": "train", "id": "0", "instruction": "", "success": True}
    return summary | {"training": [RUN | {"pool": 8} | dict(run)]} | changes, [record]


@pytest.mark.parametrize(
    ("run", "changes", "said"),
    [
        ({"algorithm": "grpo"}, {}, "algorithm"),
        ({"steps": 2000}, {}, "steps"),
        ({"imitation_steps": 500}, {}, "imitation_steps"),
        ({"pool": 9}, {}, "pool"),
        ({"seed": 0}, {"agent": "a copy"}, "same seed twice"),
        ({}, {"settings": {"policy.head": "flat"}}, "policy.head"),
        ({}, {"greedy": True}, "greedy"),
        ({}, {"protocol": "eb_habitat"}, "protocol"),
        ({}, {"training": [RUN, RUN]}, "number of training runs"),
    ],
)
def test_unlike_runs_are_not_seeds(run, changes, said):
    with pytest.raises(InputError, match=said):
        comparison.method_of("mine", [evaluation(), evaluation({"seed": 1} | run, **changes)])


@pytest.mark.parametrize(("steps", "changes"), [(1030, {}), (1400, {"update_steps": 512})])
def test_seeds_may_end_on_other_steps(steps, changes):
    both = [evaluation(**changes), evaluation({"seed": 1, "steps": steps}, **changes)]
    assert len(comparison.method_of("mine", both).summaries) == 2


def under(*changes, first=(), **run):
    """Each change is a step and a learning rate."""
    later = [{"step": step, "ppo.learning_rate": rate} for step, rate in changes]
    return {"settings": [{"step": 0, "ppo.learning_rate": 0.1} | dict(first), *later], **run}


@pytest.mark.parametrize(
    ("one", "other", "said"),
    [
        (
            under(first={"algorithm_settings": None}),
            under(first={"algorithm_settings": {"a": 1}}),
            "algorithm_s",
        ),
        ({"tasks": "t.yaml", "tasks_digest": "a"}, {"tasks": "t.yaml", "tasks_digest": "b"}, "tasks_digest"),
        ({"tasks": "t.yaml", "tasks_digest": "a"}, {"tasks": "u.yaml", "tasks_digest": "a"}, None),
        ({"tasks": "t.yaml", "tasks_digest": "a"}, {"tasks": "u.yaml"}, "tasks"),
        (under(), under((990, 0.2)), "changed in the course"),
        (under((500, 0.3)), under((500, 0.2)), "changed in the course"),
        (under((200, 0.2)), under((500, 0.2)), "changed in the course"),
        (under((510, 0.2)), under((500, 0.2)), None),
        (under(steps=400, chosen_by_validation=True), under((500, 0.2), chosen_by_validation=True), None),
        (under(steps=900, chosen_by_validation=True), under((500, 0.2), chosen_by_validation=True), "course"),
    ],
)
def test_seeds_were_trained_under_the_same_settings_at_the_same_steps(one, other, said):
    both = [evaluation(one), evaluation({"seed": 1} | other)]
    with pytest.raises(InputError, match=said) if said else contextlib.nullcontext():
        comparison.method_of("mine", both)


def test_policies_on_other_revisions_of_a_backbone_are_not_seeds(llarp):
    policy = tiny_policy(tiny_env())
    for seed, commit in enumerate("ab"):
        policy.history = [RUN | under(seed=seed)]
        policy.revisions = {"language": commit}
        package.evaluate(policy, PLAIN, splits="train", count=1, out=commit)
    code, printed = llarp("report", "a,b")
    assert (code, "revisions.language" in printed) == (2, True)


def test_a_training_file_is_found_from_another_folder_and_is_named_if_it_is_gone(
    llarp, tmp_path, monkeypatch
):
    episodes = training_episodes(3)[:]
    write_json_lines(episodes[:2], file := tmp_path / "mine.jsonl")
    policy, _ = package.train([*SMOKE, "episodes=mine.jsonl", "run.total_steps=1"])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_json_lines(episodes[1:], Path("test.jsonl"))
    assert package.evaluate(policy, PLAIN, episodes="test.jsonl")["seen_episodes"] == 1
    file.unlink()
    found = package.evaluate(policy, PLAIN, episodes="test.jsonl")
    assert "training file mine.jsonl is missing" in " ".join(results.caveats(found))


def test_runs_with_other_learning_rates_are_not_seeds_and_a_training_file_is_marked(llarp):
    write_json_lines(training_episodes(2), Path("mine.jsonl"))
    policy = tiny_policy(tiny_env())
    log = "".join(
        json.dumps({"steps": 100 * n, "episodes": 5, "success": n / 10}) + "\n" for n in range(1, 4)
    )
    for seed, rate in enumerate((0.1, 0.1, 0.2)):
        policy.history = [RUN | {"seed": seed, "episodes": "mine.jsonl", "episodes_file": "mine.jsonl"}]
        policy.save_pretrained(f"run{seed}/policy")
        ppo = {"learning_rate": rate, "env_workers": seed, "num_envs": 1, "rollout_steps": 100}
        Path(f"run{seed}/config.yaml").write_text(yaml.safe_dump({"ppo": ppo}))
        Path(f"run{seed}/metrics.jsonl").write_text(log)
        policy.name_or_path = f"run{seed}"
        found = package.evaluate(policy, PLAIN, episodes="mine.jsonl", out=f"e{seed}")
    assert found["curve"] == [(300, 0.25)]
    code, printed = llarp("report", "e0,e1", "out=t.tex")
    assert (code, "Trained on 2 of these very episodes" in " ".join(printed.split())) == (0, True)
    assert "\ntrained on test tasks & yes \\\\\n" in Path("t.tex").read_text()
    code, printed = llarp("report", "e0,e2")
    assert (code, "ppo.learning_rate" in printed) == (2, True)


def test_training_episodes_are_told_by_content(tmp_path):
    episodes = evaluation_episodes("context", 6)[:]
    write_json_lines(episodes[:4], file := tmp_path / "train.jsonl")
    run = RUN | {"episodes": file.name, "episodes_file": str(file), "pool": 4}
    run["episodes_digest"] = digests.of_episodes(file)
    renamed = [dataclasses.replace(e, id=f"other {e.id}", split="mine") for e in episodes[1:]]
    assert overlap(Source(renamed, "", "stored"), [run]).episodes == 3
    assert overlap(Source(episodes, "", "stored"), [run | {"pool": 2}]).episodes == 2

    moved = file.rename(tmp_path / "moved.jsonl")
    assert overlap(Source(episodes[:4], "", "stored", files=[moved]), [run]).episodes == 4
    write_json_lines(episodes[4:], file)
    assert overlap(Source(episodes[4:], "", "stored", files=[file]), [run]).episodes == 0
    assert overlap(Source(training_episodes(5), "", "generated"), [RUN | {"pool": 3}]).episodes == 3


def test_every_table_shows_who_is_privileged(llarp):
    for agent in ("random", "planner"):
        llarp("eval", f"policy={agent}", "splits=[train]", "count=1", f"out={agent}", *PLAIN)
    for out in ("t.tex", "t.md"):
        llarp("report", "random", "planner", f"out={out}")
    assert r"privileged & no & yes \\" in Path("t.tex").read_text().splitlines()
    assert ["| random |" in (text := Path("t.md").read_text()), "| planner (privileged) |" in text] == [
        True
    ] * 2


def test_a_split_with_the_name_of_an_aggregate_is_scored_beside_it(llarp):
    episodes = [evaluation_episodes(split, 1)[0] for split in AGGREGATES["behaviour"]]
    own = [dataclasses.replace(e, split="behaviour") for e in evaluation_episodes("train", 2)]
    write_json_lines(episodes + own, Path("e.jsonl"))
    for agent in ("random", "planner"):
        llarp("eval", f"policy={agent}", "episodes=e.jsonl", f"out={agent}", *PLAIN)
    compared = comparison.compare([comparison.read_method(agent) for agent in ("random", "planner")])[1]
    for part in ("scores", "differences"):
        assert [compared[part][name]["episodes"] for name in ("behaviour", "behaviour (split)")] == [4, 2]
    assert llarp("report", "random", "planner", "out=t.md")[0] == 0
    assert "| behaviour (split) |" in Path("t.md").read_text()


@pytest.mark.filterwarnings("error:Glyph")
def test_a_figure_finds_a_font_for_a_name_or_is_refused(llarp):
    llarp("eval", "policy=planner", "splits=[train]", "count=1", "out=out", *PLAIN)
    # Of matplotlib's own fonts, STIX has the hiragana and DejaVu Sans does not. U+0378 is not assigned.
    assert llarp("report", "out", "names=Базаの", "out=kept.png")[0] == 0
    code, printed = llarp("report", "out", "names=a\u0378", "out=lost.png")
    assert (code, "no installed font" in printed, Path("lost.png").exists()) == (2, True, False)


@pytest.mark.parametrize("texts", [("яблоко", "стакан"), ("\U0001aff0", "\U0001aff1")])
def test_captions_in_other_scripts_are_not_identical_boxes(texts):
    frame = np.zeros((8, 8, 3), np.uint8)
    one, other = (animation.encoded([animation.Shot(frame, text, "start")], "gif") for text in texts)
    assert one != other


def logged(envs, imitated_updates, rate):
    """Updates of four steps. A success takes 3 steps and a failure 20, and the planner always succeeds."""
    rng = np.random.default_rng(0)
    left = np.zeros(envs, int)
    wins = np.zeros(envs, bool)
    for update in range(1, 61):
        ended = []
        for _ in range(4):
            wins = np.where(left == 0, (rng.random(envs) < rate) | (update <= imitated_updates), wins)
            left = np.where(left == 0, np.where(wins, 3, 20), left) - 1
            ended += wins[left == 0].tolist()
        steps = {"steps": 4 * envs * update, "imitation_steps": 4 * envs * min(update, imitated_updates)}
        yield steps | {"episodes": len(ended)} | ({"success": np.mean(ended)} if ended else {})


@pytest.mark.parametrize("imitated_updates", [0, 10])
def test_a_curve_is_the_policys_own_rate_from_its_first_point(tmp_path, imitated_updates):
    updates = list(logged(256, imitated_updates, 0.3))
    assert updates[imitated_updates]["success"] == 1, "the first episodes to end are all successes"
    # Each of four ranks has 64 of the environments.
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"ppo": {"num_envs": 64, "rollout_steps": 4}}))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(u) + "\n" for u in updates) + '{"ste')
    steps, shares = np.array(run_around(tmp_path).learning_curve("success")).T
    assert shares == pytest.approx(0.3, abs=0.1)
    assert (len(steps) > 3, steps[-1]) == (True, updates[-1]["steps"])


def test_one_episode_or_imitation_alone_makes_no_curve():
    assert curve.of_updates([{"steps": 8, "episodes": 1, "success": 1.0}], 1) is None
    config = {"ppo.num_envs": 8, "ppo.rollout_steps": 4}
    assert curve.of_updates(upgrade.metrics(list(logged(8, 60, 0.3)), config), 8) is None


@pytest.mark.parametrize(("imitated", "kept"), [(0, [20, 30, 40]), (20, [40]), (40, [])])
def test_a_stored_curve_loses_the_planners_points_and_its_warm_up(tmp_path, imitated, kept):
    summary = json.loads((STORED / "benchmark_run/results.json").read_text())
    summary.pop("settings", None)
    summary["training"] = [RUN | {"imitation_steps": imitated}]
    summary["curve"] = [[steps, 0.5] for steps in (10, 20, 30, 40)]
    (tmp_path / "results.json").write_text(json.dumps(summary))
    assert [steps for steps, _ in results.read_summary(tmp_path)["curve"]] == kept
