"""Scratch, the controls, the recurrent baselines, imitation and continued training."""

import json

import numpy as np
import pytest
import torch
from processes import metrics, weights
from tiny import (
    collector_of,
    each_span,
    objective_of,
    rollouts,
    tiny_env,
    tiny_policy,
    updates,
    whole,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, T5Config, T5EncoderModel

from llarp import Policy
from llarp.models.loading import load_causal_model, load_language_model
from llarp.rl.collection import collect
from llarp.rl.imitation import Imitation

TINY = "train", "preset=smoke", "run.dir=run", "run.eval_episodes=0"


def saved(folder, model):
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "sofa": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def test_the_controls_keep_only_the_weights_that_they_name(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    original = LlamaForCausalLM(LlamaConfig(vocab_size=3, **sizes))
    name = saved(tmp_path, original)

    def kept(model):
        pairs = zip(model.named_parameters(), original.model.parameters(), strict=True)
        return {key for (key, weight), was in pairs if weight.ndim > 1 and torch.equal(weight, was)}

    assert len(kept(load_language_model(name, None, torch.float32, "all")[0])) == 15
    assert kept(load_language_model(name, None, torch.float32, "embeddings")[0]) == {"embed_tokens.weight"}
    whole, _ = load_causal_model(name, torch.float32, "policy.reader", random_layers=True)
    assert kept(whole.model) == {"embed_tokens.weight"}
    assert kept(load_language_model(name, None, torch.float32, "none")[0]) == set()


@pytest.mark.parametrize("head", ["flat", "tied"])
@pytest.mark.parametrize("kind", ["scratch", "flan"])
def test_a_trained_language_model_changes_throughout_and_is_saved(tmp_path, kind, head):
    settings = {"train_language": True, "head": head}
    if kind == "flan":
        encoder = T5EncoderModel(
            T5Config(vocab_size=3, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
        )
        settings |= {"core": "lstm", "language": saved(tmp_path / "t5", encoder)}
    env = tiny_env()
    policy = tiny_policy(env, **settings)
    before = [weight.clone() for weight in policy.language.parameters()]
    updates(policy)(rollout := rollouts(env, policy)(6))
    assert not any(map(torch.equal, before, policy.language.parameters()))
    policy.save_pretrained(tmp_path / "policy")
    spans = whole(rollout)
    torch.testing.assert_close(Policy.from_pretrained(tmp_path)(spans), policy(spans))


def test_the_lstm_equals_a_loop_over_each_episode():
    env = tiny_env(patience=5)
    policy = tiny_policy(env, core="lstm")
    next_rollout = rollouts(env, policy)
    for rollout in (next_rollout(3), next_rollout(6)):
        for spans in (rollout.spans([segment]) for segment in rollout.segments):
            ((trajectory, start, _),), state, hidden = each_span(spans), None, []
            tokens, pooled = policy.embed(spans.context), trajectory.instruction.pooled_D[None]
            for token in torch.nn.functional.layer_norm(tokens, tokens.shape[-1:]):
                output, state = policy.lstm.layer(torch.cat([token, pooled], 1), state)
                hidden.append(policy.lstm.output(output))
            values = policy.decode(torch.cat(hidden)[start:], tokens[start:], spans).values_N
            torch.testing.assert_close(spans.steps["value"], values, atol=1e-4, rtol=0)


def test_imitation_minimises_the_cross_entropy_of_the_planners_skills():
    env = tiny_env()
    policy = tiny_policy(env)
    rollout = collect([collector_of(env, policy)], 20, np.random.default_rng(0), demonstrate=True)
    assert (rollout.invalid, {finished.success for finished in rollout.finished}) == (0, {True})
    objective = objective_of(policy, Imitation, value_weight=0, entropy_weight=0, verb_entropy_weight=0)
    objective.add_targets(rollout)
    decision = policy(spans := whole(rollout))
    expected = torch.nn.functional.nll_loss(decision.log_probabilities_NA, spans.steps["skill"])
    torch.testing.assert_close(objective.losses(spans, decision)["loss"].mean(), expected)


@pytest.mark.parametrize(
    ("imitated", "label"), [(0, "reward"), (100, "imitation and reward"), (300, "imitation")]
)
def test_results_say_what_a_policy_learned_from(llarp, tmp_path, imitated, label):
    llarp(*TINY, "run.total_steps=300", f"run.imitation_steps={imitated}")
    _, printed = llarp("eval", "policy=run", "splits=[train]", "count=1", "gif_episodes=0", "out=out")
    results, lines = json.loads((tmp_path / "out/results.json").read_text()), metrics(tmp_path / "run")
    assert (results["learned_from"], "imitation" in printed) == (label, imitated > 0)
    assert results["training"][0]["steps"] == lines[-1]["steps"]
    assert imitated < 300 or results["curve"] is None, "the planner's success is no learning curve"
    assert (lines[0].get("expert/invalid_rate") == 0, lines[-1].get("expert/invalid_rate") == 0) == (
        imitated > 0,
        imitated == 300,
    )


def test_a_saved_policy_goes_on_with_a_new_family_and_its_results_say_so(llarp, tmp_path):
    llarp(*TINY, "run.dir=first", "run.total_steps=100", "policy.head_width=8")
    further = *TINY, "run.start_from=first", "task.families=[move_all]", "run.total_steps=200", "run.seed=1"
    assert llarp(*further, "ppo.learning_rate=0")[0] == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "first")
    assert {key for line in metrics(tmp_path / "run") for key in line if "/" in key} == {"success/move_all"}

    assert llarp(*further, "run.total_steps=400")[0] == 0
    assert weights(tmp_path / "run") != weights(tmp_path / "first")
    _, printed = llarp("eval", "policy=run", "splits=[train]", "count=1", "gif_episodes=0", "out=out")
    runs = json.loads((tmp_path / "out/results.json").read_text())["training"]
    assert ([len(run["families"]) for run in runs], "Trained on move_all" in printed) == ([9, 1], True)

    code, printed = llarp(*further, "run.dir=other", "policy.layers=1")
    assert (code, "another policy.layers" in printed, (tmp_path / "other").exists()) == (2, True, False)


def test_training_further_with_stop_says_that_the_decoder_starts_anew(llarp):
    llarp(*TINY, "run.dir=first", "run.total_steps=1")
    code, printed = llarp(*TINY, "run.start_from=first", "task.require_stop=true", "run.total_steps=1")
    assert (code, "start anew: head, step_embeddings.own_state." in " ".join(printed.split())) == (0, True)
