"""How likely a language model finds each of many short answers. What they begin with is computed once.

What all questions begin with is the cache's prompt. The rest is read as trees of tokens:

    Task: ─ Ring ─ the ─ bell ─ . ─ Next: ┬ walk ┬ bell
                                          │      └ gate
                                          └ pull ─ rope

Shapes: N tokens of a tree, U of them that an answer's token follows, K tokens of answers, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch

from llarp.common.devices import to_device, to_host
from llarp.models.attention import KVCache
from llarp.models.backbone import Backbone

_TREE_TOKENS = 256
"""A larger tree repeats fewer beginnings, but its attention takes the square."""


class Query(NamedTuple):
    question: tuple[int, ...]
    answer: tuple[int, ...]


class _Tree:
    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}
        """By its parent's place and its token, the place of each."""
        self.asked: list[tuple[int, int, int]] = []
        """For each token of an answer: its query's number, the place that it follows, and itself."""

    def add(self, number: int, question: Sequence[int], answer: Sequence[int]) -> None:
        path = [-1]
        for token in [*question, *answer][:-1]:
            path.append(self.nodes.setdefault((path[-1], token), len(self.nodes)))
        self.asked += [(number, *pair) for pair in zip(path[len(question) :], answer, strict=True)]


@torch.no_grad()
def log_likelihoods(model: Backbone, queries: Sequence[Query]) -> list[float]:
    """Of each answer after its question. Both have at least one token."""
    columns = zip(*(query.question[:-1] for query in queries), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    prompt_PL2HE = model.prefill(model.embed(shared), [len(shared)]).past_NL2HE if shared else None
    cache = KVCache(1, prompt_PL2HE=prompt_PL2HE)

    totals = np.zeros(len(queries))
    for tree in _trees(queries, len(shared)):
        parent_N, token_N = np.array(list(tree.nodes)).T
        hidden_ND = model.branch(cache, [0], model.embed(token_N), [len(token_N)], parent_N)
        query_K, node_K, token_K = np.array(tree.asked).T
        node_U, place_K = np.unique(node_K, return_inverse=True)
        log_probabilities_UV = model.logits(hidden_ND[to_device(node_U, model.device)]).log_softmax(dim=1)
        index_2K = to_device(np.stack([place_K, token_K]), model.device)
        np.add.at(totals, query_K, to_host(log_probabilities_UV[tuple(index_2K)]))
    return list(totals.tolist())


def _trees(queries: Sequence[Query], skipped: int) -> Iterator[_Tree]:
    """In sorted order, those that begin alike are neighbours."""
    tree = _Tree()
    for number in sorted(range(len(queries)), key=queries.__getitem__):
        tree.add(number, queries[number].question[skipped:], queries[number].answer)
        if len(tree.nodes) >= _TREE_TOKENS:
            yield tree
            tree = _Tree()
    if tree.nodes:
        yield tree
