"""`llarp explain`, with policies whose true cause is known."""

import json
import re
import runpy
import shutil
from contextlib import closing
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import tasks  # noqa: F401
import torch
from helpers import SKILL
from hypothesis import given
from hypothesis import strategies as st
from processes import SMOKE
from tiny import TIED, tiny_env, tiny_policy

from language_rearrangement.worlds.builtin import BuiltinWorld
from llarp import Decision, Policy
from llarp.config.parsing import explain_settings
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.evaluation import explanation
from llarp.evaluation.explainer import Explainer
from llarp.evaluation.explanation import Cause, Step, cited, sentence
from llarp.evaluation.stored_evaluation import StoredEvaluation
from llarp.policy.distributions import Gaussian
from llarp.policy.features.history import FEATURES

PLAIN = "gif_episodes=0", "report_frames=0", "out=out"
TEXT = "Bring the red apple, please."
SCRIPT = "nav sofa", "nav sink", "pick apple", "nav chair", "place chair", "nav sofa"


class Rule(torch.nn.Module):
    """A decoder that gives `nav sofa` 0.9 where its condition holds, and else 0.09."""

    def __init__(self, holds):
        super().__init__()
        self.holds = holds

    def forward(self, hidden_ND, tokens_ND, spans):
        chance_N = torch.where(torch.as_tensor(self.holds(spans)), 0.9, 0.09)
        chances_NA = ((1 - chance_N) / 69)[:, None].repeat(1, 70)
        chances_NA[:, SKILL["nav sofa"]] = chance_N
        return Decision(chances_NA.log(), 0 * chance_N)


def scripted(shade, text=TEXT):
    """The hand is full from the pick to the place."""
    frame = np.full((32, 32, 3), shade, np.uint8)
    return [
        Step({"image": frame, "instruction": text, "holding": now in (3, 4)}, SKILL[name])
        for now, name in enumerate(SCRIPT)
    ]


def causes_under(policy, steps, others):
    return explanation.causes(policy, steps, SCRIPT, explanation.sense_effects(policy, steps, others))


def history(spans, name, feature="used"):
    return spans.steps["history"][:, SKILL[name], FEATURES.index(feature)]


@pytest.mark.parametrize(
    ("holds", "cause"),
    [
        (lambda spans, _: ["red" in one.text for one in spans.trajectories], ("word", 2, "red")),
        (lambda spans, _: history(spans, "nav sink"), ("step", 1, "nav sink")),
        (lambda spans, _: history(spans, "nav chair"), ("step", 3, "nav chair")),
        # Had it not put the apple down, its hand would still be full.
        (lambda spans, _: ~spans.steps["holding"], ("step", 4, "place chair")),
        (lambda spans, lit: (spans.steps["features"] == lit).flatten(1).all(dim=1), ("sense", 0, "frames")),
    ],
)
def test_the_one_true_cause_is_cited_and_nothing_else_has_an_effect(holds, cause):
    policy = tiny_policy(tiny_env(), history=True)
    policy.vision.keep_features(1)
    steps = scripted(200)
    lit = policy.vision.encode(steps[0].observation["image"][None], [0])
    policy.head = Rule(lambda spans: holds(spans, lit))
    last = causes_under(policy, steps, [scripted(50)[:2], scripted(90)])[-1]
    assert len(last) == 5 + 1 + 5
    assert [its for its in last if its.effect] == cited(last) == [(*cause, pytest.approx(0.9))]


def test_a_step_that_is_cut_out_leaves_the_hand_to_the_skills_that_did_change_it():
    policy = tiny_policy(tiny_env(), history=True)
    policy.head = Rule(lambda spans: ~history(spans, "nav sink", "has changed the hand"))
    assert cited(causes_under(policy, scripted(0), [scripted(0)])[-1]) == []


def test_words_are_those_of_the_instruction_at_that_step_in_any_number_of_batches(monkeypatch):
    monkeypatch.setattr(explanation, "_ROWS_AT_ONCE", 3)
    policy = tiny_policy(tiny_env())
    policy.head = Rule(lambda spans: [bool(re.search("red|Stop", one.text)) for one in spans.trajectories])
    steps = scripted(0)[:3] + scripted(0, "Stop")[3:]
    first, *_, last = causes_under(policy, steps, [steps])
    assert [cause[:3] for cause in cited(first) + cited(last)] == [("word", 2, "red"), ("word", 0, "Stop")]


def test_the_mean_effect_on_sampled_numbers_is_the_total_variation_distance():
    class Shifted(torch.nn.Module):
        def forward(self, hidden_ND, tokens_ND, spans):
            mean_N2 = torch.tensor([[float("red" in one.text), 0] for one in spans.trajectories])
            return Decision(Gaussian(mean_N2, torch.ones_like(mean_N2)), mean_N2[:, 1])

    with closing(GymnasiumBatch("Dial-v0", 1, image_size=32)) as env:
        policy = tiny_policy(env)
        seen = {part: rows[0] for part, rows in env.reset(seed=0)[0].items()} | {"instruction": "red"}
    policy.head = Shifted()
    steps = [Step(seen, [NormalDist(1).inv_cdf((n + 0.5) / 40), 0.3]) for n in range(40)]
    found = explanation.effects(policy, steps, [explanation.with_word(steps, "red", 0, "blue")])
    assert found.mean() == pytest.approx(2 * NormalDist().cdf(0.5) - 1, abs=0.005)


@given(st.text("ab '-,.é猫\n", max_size=20), st.data())
def test_one_word_is_left_out_and_the_others_stay(text, data):
    text += " end"
    words = explanation.words_of(text)
    number = data.draw(st.integers(0, len(words) - 1))
    (step,) = explanation.with_word([Step({"instruction": text}, 0)], text, number, "")
    assert explanation.words_of(step.observation["instruction"]) == words[:number] + words[number + 1 :]


def test_the_sentence_has_the_three_strongest_causes_and_none_that_is_weak():
    weak = [Cause("word", 0, "Go", 0.24), Cause("step", 0, "wait", 0.0)]
    strong = [
        Cause("step", 1, "nav sink", 0.5),
        Cause("word", 3, "cup", 0.97),
        Cause("sense", 0, "frames", 0.4),
    ]
    assert sentence([*weak, Cause("word", 1, "to", 0.3), *strong]) == (
        "It is 97% less likely without word 4 (cup), 50% without step 2 (nav sink), 40% with another "
        "episode's frames."
    )
    assert sentence(weak).startswith("Taking away any one")


def saved(env, **settings):
    with closing(GymnasiumBatch(env, 1, image_size=32) if env else tiny_env()) as made:
        policy = tiny_policy(made, **settings)
    policy.save_pretrained("tiny")


def data_of(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', Path(page).read_text())[1])


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        (["splits=[context]"], TIED | {"motion": True}),
        (["splits=[context]", "protocol=eb_habitat"], {"core": "lstm"}),
        (["env=Robot-v0"], {"tune_vision": "trained"}),
        (["env=Doors-v0"], {"head": "words"}),
        (["env=Doors-v0", "greedy=true"], {"head": "words", "reasoning_tokens": 2}),
        (["env=Dial-v0"], {"head": "gaussian"}),
        (["env=Switches-v0"], {"head": "factored"}),
        (["env=Lift-v0"], {}),
    ],
)
def test_the_policy_decides_again_as_it_did_in_the_evaluation(llarp, monkeypatch, words, settings):
    env = "[Bell-v0,Lift-v0]" if "env=Lift-v0" in words else dict(w.split("=") for w in words).get("env")
    given = [f"policy.{'words.' * ('reasoning' in key)}{key}={value}" for key, value in settings.items()]
    if env:
        assert llarp("train", *SMOKE, f"env={env}", "run.total_steps=1", *given)[0] == 0
        policy = Policy.from_pretrained("run")
        for weight in policy.trained_parameters().values():
            weight.data += 0.1 * torch.randn_like(weight)
        policy.save_pretrained("tiny")
    else:
        saved(None, **settings)
    assert llarp("eval", "policy=tiny", "count=2", "precision=fp32", *words, *PLAIN)[0] == 0
    asked = explain_settings(["out", "precision=fp32", "steps=5"])
    stored = StoredEvaluation(asked)
    explainer = Explainer(stored, asked, BuiltinWorld())
    values = []
    explainer.policy.register_forward_hook(lambda _, __, decision: values.append(decision.values_N[0].item()))
    record = stored.records[1]
    (log_p_T,) = explanation.log_probabilities(explainer.policy, [explainer.replayed(1).steps])
    assert values == pytest.approx([remark["value"] for remark in record["remarks"][:5]], abs=1e-3)
    for log_p, name, choices in zip(log_p_T, record["skills"], record["choices"] or (), strict=False):
        assert name not in dict(choices) or np.exp(log_p) == pytest.approx(dict(choices)[name], abs=1e-3)

    code, printed = llarp("explain", "out", record["id"], "steps=3")
    assert code == 0
    assert all(f"{now + 1}. {name}. " in printed for now, name in enumerate(record["skills"][:3]))
    assert ("For the later ones" in printed) == (record["steps"] > 3)


@pytest.mark.parametrize(
    ("shown", "sense"), [("wrist", "frames"), ("arm", "readings"), ("feedback", "texts")]
)
def test_a_policy_relies_only_on_the_sense_that_has_the_cue(llarp, shown, sense):
    saved("Robot-v0")
    keyword = f"env_kwargs.shown={shown}"
    assert llarp("eval", "policy=tiny", "env=Robot-v0", keyword, "count=6", "precision=fp32", *PLAIN)[0] == 0
    assert llarp("explain", "out", keyword, "precision=fp32")[0] == 0
    found = data_of("runs/explained.html")["reliance"]["splits"]["Robot-v0"]
    assert {name for name, its in found.items() if its["share"] > 1e-5} == {sense}
    low, high = found[sense]["ci95"]
    assert (0 <= low < found[sense]["share"] < high, found[sense]["episodes"]) == (True, 6)


def test_a_blind_policy_is_never_said_to_have_looked(llarp, monkeypatch):
    monkeypatch.setattr(explanation, "LEAST_CITED", 1e-9)
    monkeypatch.setattr(explanation, "_MOST_CITED", 100)
    for blind in (False, True):
        saved(None, blind=blind)
        assert llarp("eval", "policy=tiny", "splits=[context]", "count=2", *PLAIN)[0] == 0
        assert llarp("explain", "out", "steps=4", "out=why.html")[0] == 0
        data = data_of("why.html")
        assert any("frames" in why["sentence"] for why in data["episodes"][0]["why"]) != blind
        assert (data["reliance"]["splits"]["context"]["frames"]["ci95"] == [0, 0]) == blind


def test_a_run_is_explained_by_its_own_policy_wherever_it_is_moved_and_by_no_other(llarp):
    words = *SMOKE, "env=Switches-v0", "run.eval_episodes=2", "run.total_steps=1"
    assert llarp("train", *words)[0] == 0
    shutil.move("run", "moved")
    before = {path: path.read_bytes() for path in Path("moved/eval").iterdir()}
    assert llarp("explain", "moved")[0] == 0
    assert {path: path.read_bytes() for path in Path("moved/eval").iterdir()} == before

    shutil.copytree("moved/eval", "apart")
    assert "policy=FOLDER" in llarp("explain", "apart")[1]
    assert llarp("train", *words, "run.eval_episodes=0")[0] == 0
    code, printed = llarp("explain", "apart")
    assert (code, "run was not trained as" in printed) == (2, True)
    assert llarp("explain", "apart", "policy=moved")[0] == 0
    assert sorted(path.name for path in Path("runs").iterdir()) == ["explained-2.html", "explained.html"]


def test_what_cannot_be_explained_is_refused(llarp):
    saved(None)
    for agent in ("tiny", "planner"):
        assert (
            llarp("eval", f"policy={agent}", "splits=[train]", "count=1", *PLAIN, f"out=of_{agent}")[0] == 0
        )
    reasoning = "policy.head=words", "policy.words.reasoning_tokens=2"
    assert (
        llarp("train", *SMOKE, "env=Doors-v0", "run.total_steps=1", "run.eval_episodes=2", *reasoning)[0] == 0
    )
    Path("mine.html").write_text("mine")
    for words, message in (
        ([], "give an evaluation"),
        (["nowhere"], "Give the folder of an evaluation"),
        (["of_planner"], "only a trained policy"),
        (["of_tiny"], "train has one episode"),
        (["of_tiny", "train/0/1"], "unknown episode"),
        (["of_tiny", "out=mine.html"], "is not a report"),
        (["of_tiny", "out=why.txt"], "must name an .html file"),
        (["run"], "greedy=true"),
    ):
        code, printed = llarp("explain", *words)
        assert (code, message in printed) == (2, True), printed
    assert (Path("mine.html").read_text(), list(Path().glob("runs/*"))) == ("mine", [])


def test_the_test_of_faithfulness_tells_true_explanations_from_false_ones():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/faithfulness.py"))
    policy = tiny_policy(tiny_env())
    policy.head = Rule(lambda spans: ["red" in one.text for one in spans.trajectories])
    steps = scripted(0)[:1]
    found = [
        list(script["of_words"](policy, steps, causes, ["blue"], np.random.default_rng(0)))
        for causes in (causes_under(policy, steps, [steps]), [[Cause("word", 0, "Bring", 1.0)]])
    ]
    assert found == [[("word", pytest.approx(0.9), 0)], [("word", 0, pytest.approx(0.9 / 4))]]
