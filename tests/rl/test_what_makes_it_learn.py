"""Muon, the prior and self-imitation: each against a plain formula, and the first two on a task."""

import gymnasium
import numpy as np
import pytest
import tasks  # noqa: F401
import torch
from gymnasium import spaces
from processes import metrics
from tiny import objective_of, rollouts, saved_llama, tiny_env, tiny_policy, whole
from torch.utils.flop_counter import FlopCounterMode

import llarp
from language_rearrangement import SKILLS
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.evaluation import seen
from llarp.rl import optimisers
from llarp.rl.prior import Prior

THINGS = ["apple", "ball", "book", "bowl", "box", "clock", "coat", "cup", "drill", "egg"]
THINGS += ["fork", "hammer", "hat", "key", "knife", "lamp", "lemon", "pen", "rope", "shoe"]


class Names(gymnasium.Env):
    """It pays for the one thing in twenty that its sentence names, and only when that is taken twice."""

    metadata = {"render_modes": [], "skills": [f"take {thing}" for thing in THINGS]}  # noqa: RUF012
    action_space = spaces.Discrete(len(THINGS))
    observation_space = spaces.Dict(goal=spaces.Text(60))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, self.taken = self.np_random.integers(len(THINGS)), []
        before = self.np_random.choice(["the", "a", "that", "my"])
        self.goal = f"{before} {THINGS[self.wanted]}"
        return {"goal": self.goal}, {}

    def step(self, action):
        self.taken.append(action)
        success = self.taken == [self.wanted] * 2
        return {"goal": self.goal}, float(success), len(self.taken) == 2, False, {"success": success}


gymnasium.register("Names-v0", Names, max_episode_steps=2)
FLAT = {"preset": "smoke", "run.eval_episodes": 0}


def save_lopsided_model(folder):
    """One layer that averages words whose embeddings are mostly alike, so hidden states differ faintly."""
    model, _ = saved_llama(folder, ["?", "the", "a", "that", "my", *THINGS])
    for weight in model.model.layers.parameters():
        weight.fill_(weight.ndim == 1)
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.copy_(torch.eye(16))
    attention.o_proj.weight.copy_(10 * torch.eye(16))
    model.get_input_embeddings().weight.add_(2 * torch.randn(16))
    model.save_pretrained(folder)


def test_muon_and_the_prior_learn_a_task_that_neither_learns_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_lopsided_model("model")
    both = FLAT | {"env": "Names-v0", "policy.language": "model", "policy.layers": 1, "policy.head_width": 64}
    both |= {"run.total_steps": 3000, "ppo.num_envs": 32, "ppo.rollout_steps": 6, "ppo.reward_scale": 1}
    both |= {"ppo.optimiser": "muon", "ppo.learning_rate": 0.03, "ppo.minibatches": 4, "ppo.epochs": 2}
    both |= {"ppo.prior_weight": 3, "ppo.prior_share": 0.7}

    def success(folder, changes):
        logged = llarp.train(both | changes | {"run.dir": folder}).metrics
        assert "prior_loss" not in logged[-3]
        return np.mean([line["success"] for line in logged[-3:]])

    assert success("both", {}) > 0.6
    assert success("unguided", {"ppo.prior_weight": 0}) < 0.2
    assert success("adamw", {"ppo.optimiser": "adamw", "ppo.learning_rate": 0.01}) < 0.2


@pytest.mark.parametrize("has_bf16", [True, False])
def test_muon_moves_a_matrix_alike_in_strong_and_faint_directions(has_bf16, monkeypatch):
    monkeypatch.setattr(optimisers, "cpu_has_bf16", lambda: has_bf16)
    policy = tiny_policy(tiny_env())
    optimiser = optimisers.make_optimiser(policy, objective_of(policy, optimiser="muon").settings)
    weight, bias = policy.head.actor.weight, policy.head.actor.bias
    left, _, right = torch.linalg.svd(torch.randn(weight.shape), full_matrices=False)
    weight.grad = left @ torch.logspace(0, -1.5, len(right)).diag() @ right
    bias.grad = torch.linspace(-1, 1, len(bias))
    before = weight.detach().clone(), bias.detach().clone()
    optimiser.step()

    step = (before[0] - weight.detach()) / (1e-3 * 0.2 * max(weight.shape) ** 0.5)
    along = left.T @ step @ right.T
    assert along.diagonal() == pytest.approx(np.ones(len(right)), abs=0.35)
    # bf16 has 8 bits, so only fp32 keeps the gradient's own directions this well.
    assert ((along - along.diagonal().diag()).abs().max() < 1e-3) == (not has_bf16)
    assert before[1] - bias.detach() == pytest.approx(1e-3 * bias.grad.sign(), abs=1e-5)


def test_at_the_papers_widths_muon_takes_a_small_share_of_a_minibatchs_arithmetic():
    with torch.device("meta"):
        shapes = (4096, 768), (4096, 4096), (71, 4096), (512, 4096), (512, 512), (70, 512)
        whitened = [weight for weight in map(torch.empty, shapes) if optimisers._suits_muon(weight)]
        for weight in whitened:
            weight.grad = torch.empty_like(weight)
        with FlopCounterMode(display=False) as counter:
            torch.optim.Muon(whitened).step()
    # 96 steps pass 6.5e9 weights forwards and backwards, with two operations each.
    assert 0 < counter.get_total_flops() < 0.04 * (96 * 6.5e9 * 2 * 2)
    assert (512, 4096) in [weight.shape for weight in whitened]


def test_the_prior_goes_by_the_models_embeddings_and_not_by_spelling(tmp_path):
    words = ["?", "fridge", "refrigerator", "the", "a", "left", "right", "counter", "shut", "counterfeit"]
    model, _ = saved_llama(tmp_path, words)
    embeddings = torch.eye(len(words), 16)
    embeddings[2] = embeddings[1]
    model.get_input_embeddings().weight.copy_(embeddings + 5)
    model.save_pretrained(tmp_path)
    prior = Prior(tiny_policy(tiny_env(), language=str(tmp_path)))
    names = ["fridge", "left counter", "right counter"]
    assert (prior.likeness("Shut the Refrigerator", names) > 0.99).tolist() == [True, False, False]
    assert (prior.likeness("the left counter", names) > 0.99).tolist() == [False, True, False]
    assert prior.likeness("left counterfeit", names).max() < 0


@pytest.mark.parametrize("head", ["flat", "tied", "words"])
def test_the_prior_raises_the_skills_that_are_named_with_any_decoder(head):
    env = tiny_env(2)
    policy = tiny_policy(env, head=head, lora_rank=2 * (head == "words"))
    spans = whole(rollouts(env, policy)(2))
    decision = policy(spans)
    prior = Prior(policy)
    (pull_NA,) = torch.autograd.grad(
        -prior.loss(spans, decision).sum(), decision.log_probabilities_NA, retain_graph=True
    )
    assert pull_NA.sum(dim=1) == pytest.approx(np.ones(len(pull_NA)), abs=1e-5)
    for pull_A, span in zip(pull_NA, spans.span_N, strict=True):
        text = spans.trajectories[span].text
        named = np.array([skill.argument in text for skill in SKILLS])
        assert pull_A[named].min() > 10 * pull_A[~named].median()
    gradients = torch.autograd.grad(
        prior.loss(spans, decision).sum(), policy.deciding_parameters(), materialize_grads=True
    )
    assert any(gradient.any() for gradient in gradients)


def test_among_offered_texts_the_prior_follows_each_steps_own():
    env = GymnasiumBatch("Doors-v0", 2, image_size=32)
    policy = tiny_policy(env, head="words", lora_rank=2)
    prior = Prior(policy)
    spans = whole(rollouts(env, policy)(3))
    for trajectory in spans.trajectories:
        trajectory.text = "open the red door"
    decision = policy(spans)
    (pull_NA,) = torch.autograd.grad(-prior.loss(spans, decision).sum(), decision.log_probabilities_NA)
    assert {line.offers[best] for line, best in zip(spans.lines, pull_NA.argmax(dim=1), strict=True)} == {
        "open red door"
    }
    assert not pull_NA[decision.log_probabilities_NA.isneginf()].any()


def test_the_prior_fades_by_its_share_and_the_results_say_that_it_was_used(llarp, tmp_path):
    words = "preset=smoke", "run.dir=run", "ppo.prior_weight=2", "ppo.prior_share=0.5", "run.eval_episodes=1"
    code, printed = llarp("train", *words, "ppo.entropy_weight=0", "ppo.verb_entropy_weight=0")
    assert (code, "Early training was pulled" in " ".join(printed.split())) == (0, True)
    before = 0
    for line in metrics(tmp_path / "run"):
        weight = 2 * max(1 - before / 256, 0)
        expected = line["policy_loss"] + 0.5 * line["value_loss"] + weight * line.get("prior_loss", np.nan)
        assert line["loss"] == pytest.approx(expected, abs=1e-3) if weight else "prior_loss" not in line
        before = line["steps"]

    assert llarp("train", *words[:-1], "run.eval_episodes=0", "run.total_steps=1400")[0] == 0
    assert not any("prior_loss" in line for line in metrics(tmp_path / "run") if line["steps"] > before)


def test_a_policy_that_imitates_another_takes_over_its_marks():
    teacher = [{"named_held_out": True, "settings": [{"ppo.prior_weight": 1}]}]
    student = [{"demonstrations": {"sources": seen.sources_of([], teacher)}}]
    of_a_plain_teacher = [{"demonstrations": {"sources": seen.sources_of([], [{"settings": [{}]}])}}]
    for has_the_mark in (seen.had_a_prior, seen.named_held_out):
        assert (has_the_mark(student), has_the_mark(of_a_plain_teacher)) == (True, False)


def test_the_prior_is_refused_for_numbered_actions_with_the_words_that_mend_it(llarp):
    tiny = "policy.language=random:tiny", "policy.layers=1", "run.total_steps=1", "run.eval_episodes=0"
    words = "train", "preset=llarp_mlp", "env=CartPole-v1", "ppo.num_envs=2", "wandb.mode=disabled", *tiny
    code, printed = llarp(*words, "policy.vision=random:test_resnet")
    assert (code, "actions that have names" in printed, "ppo.prior_weight=0" in printed) == (2, True, True)
    assert llarp(*words, "policy.vision=random:test_resnet", "ppo.prior_weight=0")[0] == 0


def test_self_imitation_goes_on_past_the_clip_and_only_for_steps_that_did_better():
    policy = tiny_policy(env := tiny_env(1))
    spans = whole(rollouts(env, policy)(3))
    spans.steps["advantage"] = torch.tensor([2.0, -2.0, 3.0])
    now = (spans.steps["log_probability"] + torch.tensor([1.0, -1.0, 0.0])).requires_grad_()
    objective_of(policy, self_imitation_weight=0.5).policy_loss(spans, now).sum().backward()
    assert now.grad.tolist() == pytest.approx([-1, 0, -3 - 1.5])
