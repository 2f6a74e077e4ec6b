"""Answers that are read as trees are as likely as transformers finds each alone."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import saved_llama

from llarp.models import likelihood
from llarp.models.backbone import Backbone

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_llama(tmp_path_factory.mktemp("model"), list("abcd"))[0]


@settings(max_examples=25)
@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=6), st.integers(0, 3), st.integers(1, 12))
def test_each_is_as_likely_as_when_it_is_read_alone(model, pairs, shared, tree_tokens):
    queries = [likelihood.Query((3,) * shared + question, answer) for question, answer in pairs]
    expected = []
    for question, answer in queries:
        by_place = model(torch.tensor([question + answer])).logits[0].log_softmax(dim=1)
        expected.append(sum(by_place[len(question) - 1 + n, token].item() for n, token in enumerate(answer)))
    with patch.object(likelihood, "_TREE_TOKENS", tree_tokens):
        assert likelihood.log_likelihoods(Backbone(model), queries) == pytest.approx(expected, abs=1e-4)


def test_what_questions_begin_with_is_computed_once(model):
    backbone = Backbone(model)
    queries = [likelihood.Query((3, 3, 3, own, own), (token, 0)) for own in range(2) for token in range(3)]
    with patch.object(backbone, "embed", wraps=backbone.embed) as embed:
        likelihood.log_likelihoods(backbone, queries)
    assert sum(len(call.args[0]) for call in embed.call_args_list) == 3 + 2 * (2 + 3)
