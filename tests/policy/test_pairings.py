"""Any two parts train together, or are refused with the words that mend it."""

import pairings
import pytest


@pytest.fixture(scope="module")
def cases():
    return pairings.sample(pairings.CORE)


@pytest.mark.parametrize("env", pairings.CORE["env"])
def test_it_trains_with_a_ratio_of_one_as_typed_or_as_its_refusal_says(cases, env, tmp_path, monkeypatch):
    there = [case for case in cases if case["env"] == env]
    assert len(there) >= len(pairings.CORE["head"])
    pairings.assert_each_trains_as_typed_or_as_its_refusal_says(there, tmp_path, monkeypatch)
