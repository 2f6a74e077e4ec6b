import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from llarp.config import schema
from llarp.methods import tables


def test_a_command_of_the_core_loads_no_method_but_the_guided_agents_settings():
    script = "import sys, llarp; llarp.main(['report']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert sorted(name for name in loaded if name.startswith("llarp.methods.")) == [
        "llarp.methods.guided",
        "llarp.methods.guided.settings",
    ]


def test_intervals_by_hand():
    # Student's t with two degrees of freedom is 4.303, and the standard error here is 1 / sqrt(3).
    assert tables.gap_between([11, 22, 33], [10, 20, 30]) == pytest.approx((2, -0.484, 4.484), abs=1e-3)
    rows = {"a": {"x": tables.percent_of([1] * 5 + [0] * 5)}, "b": {"y": tables.mean_of([0.5])}}
    assert tables.markdown({"T": rows}).splitlines()[2:] == [
        "| a | 50.0 (23.7 to 76.3) |  |",
        "| b |  | 0.50 |",
    ]


def test_the_interval_of_a_percentage_stays_between_0_and_100():
    assert tables.mean_of([98, 99, 100], 0, 100) == pytest.approx((99, 96.516, 100), abs=1e-3)
    assert tables.mean_of([0, 1, 2], low=0) == pytest.approx((1, 0, 3.484), abs=1e-3)
    assert tables.mean_of([50], 0, 100) == (50, None, None)
    assert tables.gap_between([100, 50], [0, 50], most=100) == (50, -100, 100)


def test_samples_that_tie_do_not_make_their_mean_certain():
    assert tables.mean_of([100] * 10, 0, 100) == pytest.approx(tables.percent_of([1] * 10))
    # Wilson's interval for none of three ends at 56.15%.
    assert tables.gap_between([7, 8, 9], [7, 8, 9], most=100) == pytest.approx((0, -56.15, 56.15), abs=0.01)
    assert tables.mean_of([0.1 + 0.2, 0.3]) == (pytest.approx(0.3), None, None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kalm run.only=imagine", "Did you mean 'imagined'?"),
        ("kalm data.new_splits=[train]", "unknown name in data.new_splits"),
        ("kalm grounding.layers=9", "grounding.layers is 9, but the model has 2"),
        ("kalm grounding.model=./nowhere", "a local copy as grounding.model"),
        ("rememberer splits=[]", "splits is empty"),
        ("rememberer inspect", "there is no runs/rememberer-smoke/memory.sqlite"),
        ("rememberer agent.endpoint=nowhere", "must be a URL"),
        ("rememberer encoder=./nowhere", "cannot load the sentence encoder"),
        ("dicl data.env=CartPole-v1", "needs vectors"),
        ("dicl sac.env=Pendulm-v1", "Did you mean: `Pendulum`"),
        ("dicl data.file=nowhere.npz", "cannot read nowhere.npz"),
        ("dicl data.rest=2000", "reads at most 2,048 tokens"),
        ("dicl sac.context=49", "must fit into sac.block"),
        ("dicl sac.alpha=0.001", "no synthetic transition"),
        ("dicl sac.interval=16 sac.across=true", "Start from preset=pendulum"),
    ],
)
def test_bad_input_is_refused_by_cause_before_any_folder_is_made(llarp, tmp_path, words, message):
    code, printed = llarp(*words.split(), "preset=smoke")
    assert (code, message in printed, list(tmp_path.iterdir())) == (2, True, []), printed


def test_a_missing_extra_is_named(llarp, monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    assert llarp("dicl") == (2, "llarp dicl: this needs the extra [dicl]: pip install stable-baselines3\n")


def test_another_commands_folder_is_left_alone(llarp, tmp_path):
    assert llarp("dicl", "preset=smoke", "run.dir=run", "run.only=value")[0] == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("run/*")}
    for command in ("kalm", "train"):
        code, printed = llarp(command, "preset=smoke", "run.dir=run")
        assert (code, "no run of this command" in printed) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.glob("run/*")} == before


@pytest.mark.parametrize("method", ["rememberer", "kalm", "dicl"])
def test_a_run_begun_with_the_preset_v1_goes_on_from_its_own_file(tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    parse, folder = importlib.import_module(f"llarp.methods.{method}.settings").parse, f"runs/{method}-cpu"
    then, today = (schema.values(parse([f"preset={name}", f"run.dir={folder}"])) for name in ("v1", "cpu"))
    assert then != today
    Path(folder).mkdir(parents=True)
    for stored in (then, today):
        Path(folder, "config.yaml").write_text(yaml.safe_dump(stored))
        assert schema.values(parse([f"config={folder}/config.yaml"])) == stored
        assert schema.values(parse([])) == today
