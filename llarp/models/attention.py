"""Causal attention over packed tokens, and the key/value cache that it reads.

The new tokens of all rows lie end to end, so no padding passes through a linear layer. A token's position is
the number of tokens before it: the shared prompt's, its row's in the cache, and its row's new ones.
Shapes: N new tokens, B rows, S new and T earlier tokens in one row, P prompt tokens, L layers, 2 for keys and
values, H heads, E head width.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from llarp.common.devices import fused_attention, to_device

Integers = NDArray[np.int64]
_GROWTH = 32
_LONG = 1024
_BLOCK = 256
"""A row with more than `_LONG` new tokens attends for so many at a time, or it would take their square."""
_ALL = slice(None)


class KVCache:
    """Keys and values for a fixed set of rows, each of which restarts whenever it likes."""

    def __init__(
        self, rows: int, *, prompt_PL2HE: Tensor | None = None, first_layer: int = 0, room: int = 0
    ) -> None:
        """Every row goes on from the prompt, which is never copied. New tokens enter at `first_layer`.

        It has `room` for so many tokens in each row, and grows when it must.
        """
        self.lengths = np.zeros(rows, np.int64)
        self.first_layer = first_layer
        self.room = room
        # One tensor per layer: compiled code would copy a single large one to write into a slice of it.
        self.layers_2BHTE: dict[int, Tensor] = {}
        self.prompt_2HPE: dict[int, Tensor] = {}
        self.prompt_length = 0
        if prompt_PL2HE is not None:
            by_layer = as_prompt(prompt_PL2HE).permute(1, 2, 3, 0, 4)
            self.prompt_2HPE = dict(enumerate(by_layer, first_layer))
            self.prompt_length = len(prompt_PL2HE)

    @classmethod
    def of(
        cls, pasts_TL2HE: Sequence[Tensor], first_layer: int = 0, prompt_PL2HE: Tensor | None = None
    ) -> "KVCache":
        """A row for each past. Gradients flow back into them."""
        room = max(past.shape[0] for past in pasts_TL2HE)
        cache = cls(len(pasts_TL2HE), prompt_PL2HE=prompt_PL2HE, first_layer=first_layer, room=room)
        cache.restart(range(len(pasts_TL2HE)), pasts_TL2HE)
        return cache

    def copy(self, room: int) -> "KVCache":
        other = copy.copy(self)
        other.lengths = self.lengths.copy()
        other.room = room
        other.layers_2BHTE = {n: pad(x, (0, 0, 0, room - self.room)) for n, x in self.layers_2BHTE.items()}
        return other

    def restart(self, rows: Sequence[int], pasts_TL2HE: Sequence[Tensor]) -> None:
        """Each of `rows` forgets all but its new past. It takes one copy per layer, however many they are."""
        self.lengths[rows] = lengths = np.array([past.shape[0] for past in pasts_TL2HE])
        self.reserve(int(lengths.max()))
        index_N, column_N = ragged(lengths)
        row, column = to_device(np.stack([np.array(rows)[index_N], column_N]), pasts_TL2HE[0].device)
        for layer, entries_N2HE in enumerate(torch.cat(list(pasts_TL2HE)).unbind(1), self.first_layer):
            self.write(layer, row, column, entries_N2HE)

    def past(self, row: int) -> Tensor:
        """TL2HE: a copy of what it has of a row, as `restart` takes it."""
        length = self.lengths[row]
        by_layer = [entries[:, row, :, :length] for entries in self.layers_2BHTE.values()]
        return torch.stack(by_layer).permute(3, 0, 1, 2, 4)

    def write(self, layer: int, row_N: Tensor, column_N: Tensor, entries_N2HE: Tensor) -> None:
        if layer not in self.layers_2BHTE:
            _, _, heads, width = entries_N2HE.shape
            self.layers_2BHTE[layer] = entries_N2HE.new_zeros(2, len(self.lengths), heads, self.room, width)
        self.layers_2BHTE[layer][:, row_N, :, column_N] = entries_N2HE

    def reserve(self, length: int) -> None:
        if length > self.room:
            extra = length + -length % _GROWTH - self.room
            self.room += extra
            for layer, entries in self.layers_2BHTE.items():
                self.layers_2BHTE[layer] = pad(entries, (0, 0, 0, extra))


class Tree(NamedTuple):
    """New tokens that branch off a text instead of following each other. It is the same in every row."""

    position_S: Integers
    visible_ST: NDArray[np.bool_]
    """Which tokens each one sees: the cache's, and then the new ones."""


class Attention:
    """One forward pass's attention: `counts[i]` new tokens follow what the cache has in `rows[i]`."""

    def __init__(
        self,
        cache: KVCache,
        rows: Integers,
        counts: Integers,
        device: torch.device,
        *,
        writes: bool = False,
        fixed_shapes: bool = False,
        tree: Tree | None = None,
        parent_N: Integers | None = None,
        shift_3N: Integers | None = None,
    ) -> None:
        """If it `writes`, the new keys and values go into the cache, which no gradient survives.

        With `parent_N`, each new token follows that earlier one of its row, or with -1 the cache's last.
        `shift_3N` is added to the positions of a model that has three: time, height and width.
        """
        self._cache = cache
        self._writes = writes
        self.written: dict[int, Tensor] | None = None
        """If this is a dictionary, it gets each layer's new keys and values N2HE."""
        # Idle rows get empty queries, which is cheaper than copying the others out, unless most are idle.
        selects = 2 * len(rows) < len(cache.lengths)
        earlier_B = cache.lengths[rows] if selects else cache.lengths
        ends = cache.lengths[rows] + counts * writes
        self._grid = len(earlier_B), int(counts.max())
        self._columns = cache.room if fixed_shapes else int(ends.max())

        index_N, offset_N = ragged(counts)
        grid_row_N = index_N if selects else rows[index_N]
        query_BS = earlier_B[:, None] + np.arange(self._grid[1])
        if tree is not None:
            query_BS = np.broadcast_to(tree.position_S, self._grid)
        if parent_N is not None:
            ancestors_BSS = _ancestors(self._grid, grid_row_N, offset_N, parent_N)
            query_BS = earlier_B[:, None] + ancestors_BSS.sum(axis=2) - 1
        slot_N = grid_row_N * self._grid[1] + offset_N
        column_N = query_BS[grid_row_N, offset_N]
        self._is_dense = np.array_equal(slot_N, np.arange(query_BS.size))
        self._slot_N, self._row_N, self._column_N, self.position_N = to_device(
            np.stack([slot_N, rows[index_N], column_N, column_N + cache.prompt_length]), device
        )
        self.end = int(column_N.max()) + cache.prompt_length + 1
        """Past the last position."""
        self.shift_3N = None if shift_3N is None else to_device(shift_3N, device)
        self._selected = to_device(rows, device) if selects else None

        # What an earlier episode left behind lies at later positions, so the causal mask hides it too.
        key_BT = np.broadcast_to(np.arange(-cache.prompt_length, self._columns), (len(earlier_B), self._keys))
        if not writes:
            unused = query_BS.max() + 1
            key_BT = np.concatenate([np.where(key_BT < earlier_B[:, None], key_BT, unused), query_BS], axis=1)
        positions = to_device(np.concatenate([query_BS, key_BT], axis=1), device)
        self._query_BS1 = positions[:, : self._grid[1], None]
        self._key_B1T = positions[:, None, self._grid[1] :]
        self._given_BST: Tensor | None = None
        """What each token sees, unless that is all before it."""
        if tree is not None:
            self._given_BST = to_device(tree.visible_ST, device).expand(len(earlier_B), -1, -1)
        if parent_N is not None:
            self._given_BST = self._query_BS1 >= self._key_B1T
            self._given_BST[..., self._keys :] = to_device(ancestors_BSS, device)
        self._is_tree = tree is not None
        self._before_new = int(earlier_B.max()) if writes else self._columns
        """No row has its first new key later among its own."""
        self._masks: dict[int | None, Tensor] = {}
        self._prompt_masks: dict[int | None, Tensor] = {}

    @property
    def _keys(self) -> int:
        return self._cache.prompt_length + self._columns

    def __call__(
        self,
        layer: int,
        queries_NHE: Tensor,
        entries_N2HE: Tensor,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Returns NHE. A token sees the latest `window` tokens, with scores squashed to within `softcap`."""
        keys, values = self._entries(layer, entries_N2HE)
        shared = keys.shape[1]
        length = self._grid[1]
        prompt_2HPE = self._cache.prompt_2HPE.get(layer)
        # On a CPU, the fused kernel takes several times as long in bf16 as plain products do in fp32.
        if prompt_2HPE is None and softcap is None and not (keys.is_cpu and keys.dtype == torch.bfloat16):
            queries = self._by_key_head(queries_NHE, shared)
            (mixed,) = self._over_own_keys(partial(_fused, scale=scale), queries, keys, values, window)
            return self._packed(mixed, length)

        queries_NHE = queries_NHE.float() * (scale or queries_NHE.shape[-1] ** -0.5)
        queries = self._by_key_head(queries_NHE, shared)
        mixed, weight = self._over_own_keys(
            partial(_mix, softcap=softcap), queries, keys.float(), values.float(), window
        )
        mixed_NHE: Tensor = self._packed(mixed, length)
        if prompt_2HPE is not None:
            # All rows meet the prompt in one product, with no padding. The two softmaxes are then joined.
            prompt_mask = self._prompt_mask(window, queries_NHE.shape[1] // shared)
            queries = queries_NHE.unflatten(1, (shared, -1)).transpose(0, 1).flatten(1, 2)
            # In the model's own precision, since a long prompt is most of the work.
            with_prompt = _mix(queries.to(keys.dtype), prompt_2HPE[0], prompt_2HPE[1], prompt_mask, softcap)
            from_prompt, its_weight = (
                x.float().unflatten(1, (len(queries_NHE), -1)).transpose(0, 1).flatten(1, 2)
                for x in with_prompt
            )
            mixed_NHE = mixed_NHE.lerp(from_prompt, (its_weight - self._packed(weight, length)).sigmoid())
        return mixed_NHE.to(keys.dtype)

    def _over_own_keys(
        self,
        attend: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]],
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
    ) -> tuple[Tensor, ...]:
        """What `attend` gives for the queries, the rows' own keys and values, and their mask."""
        length = self._grid[1]
        group = queries.shape[2] // length
        prompt = self._cache.prompt_length

        def mask_of(new: slice, own_keys: int) -> Tensor:
            mask_BST = self._mask(window, new, slice(prompt, prompt + own_keys)).to(keys.dtype)
            return mask_BST.repeat_interleave(group, dim=1)[:, None]

        if length <= _LONG or self._given_BST is not None:
            if window not in self._masks:
                self._masks[window] = mask_of(_ALL, keys.shape[2])
            return attend(queries, keys, values, self._masks[window])

        def block(start: int, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
            stop = start + _BLOCK
            seen = min(self._before_new + stop, keys.shape[2])
            its_queries = queries[:, :, group * start : group * stop]
            return attend(
                its_queries, keys[:, :, :seen], values[:, :, :seen], mask_of(slice(start, stop), seen)
            )

        # The backward pass computes each block again, so no mask and no score is kept for it.
        blocks = [
            checkpoint(block, start, queries, keys, values, use_reentrant=False)
            for start in range(0, length, _BLOCK)
        ]
        return tuple(torch.cat(parts, dim=2) for parts in zip(*blocks, strict=True))

    def _prompt_mask(self, window: int | None, group: int) -> Tensor | None:
        if window is None and not self._is_tree:
            return None
        if window not in self._prompt_masks:
            mask_BSP = self._mask(window, _ALL, slice(self._cache.prompt_length))
            # A window can hide the whole prompt, whose softmax must stay finite.
            mask_NP = mask_BSP.flatten(0, 1).index_select(0, self._slot_N).clamp_min(-1e30)
            self._prompt_masks[window] = mask_NP.repeat_interleave(group, dim=0)
        return self._prompt_masks[window]

    def _mask(self, window: int | None, new: slice, keys: slice) -> Tensor:
        """To add to the scores that some new tokens give some keys. The prompt's keys come first."""
        query_BS1 = self._query_BS1[:, new]
        key_B1T = self._key_B1T[..., keys]
        visible_BST = query_BS1 >= key_B1T if self._given_BST is None else self._given_BST[:, new, keys]
        if window:
            visible_BST = visible_BST & (query_BS1 - window < key_B1T)
        return torch.where(visible_BST, 0, -torch.inf)

    def _by_key_head(self, queries_NHE: Tensor, shared: int) -> Tensor:
        """Heads that share a key become more queries of that key's head, which every fused kernel accepts."""
        return torch.unflatten(self._unpacked(queries_NHE), 2, (shared, -1)).transpose(1, 2).flatten(2, 3)

    def _packed(self, by_key_head: Tensor, length: int) -> Tensor:
        by_slot: Tensor = by_key_head.unflatten(2, (length, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        return by_slot if self._is_dense else by_slot.index_select(0, self._slot_N)

    def _entries(self, layer: int, new_N2HE: Tensor) -> Tensor:
        """Keys and values 2BHTE: the cache's columns, followed by the new ones if they are not among them."""
        if self.written is not None:
            self.written[layer] = new_N2HE
        parts = []
        if self._writes:
            self._cache.write(layer, self._row_N, self._column_N, new_N2HE)
        if self._columns:
            earlier = self._cache.layers_2BHTE[layer][..., : self._columns, :]
            parts.append(earlier if self._selected is None else earlier[:, self._selected])
        if not self._writes:
            parts.append(self._unpacked(new_N2HE).permute(2, 0, 3, 1, 4))
        return torch.cat(parts, dim=3) if len(parts) > 1 else parts[0]

    def _unpacked(self, packed: Tensor) -> Tensor:
        if not self._is_dense:
            padded = packed.new_zeros(self._grid[0] * self._grid[1], *packed.shape[1:])
            packed = padded.index_copy_(0, self._slot_N, packed)
        return torch.unflatten(packed, 0, self._grid)


class SharingAttention(Attention):
    """For rows that begin alike. The layers get only the U tokens that no earlier row has led up to."""

    def __init__(self, *arguments: Any, origin_N: Integers, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.distinct_U, self.copy_N = (
            to_device(index, self.position_N.device) for index in np.unique(origin_N, return_inverse=True)
        )
        self.position_N = self.position_N[self.distinct_U]

    def __call__(
        self,
        layer: int,
        queries_NHE: Tensor,
        entries_N2HE: Tensor,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        every = queries_NHE[self.copy_N], entries_N2HE[self.copy_N]
        return super().__call__(layer, *every, *more, **options)[self.distinct_U]


def as_prompt(past_PL2HE: Tensor) -> Tensor:
    """The same values, laid out as a cache reads them. Done ahead, it saves each new cache a copy."""
    return past_PL2HE.permute(1, 2, 3, 0, 4).contiguous().permute(3, 0, 1, 2, 4)


def origins(sentences: Iterable[Sequence[int]]) -> Integers:
    """For each token of sentences that lie end to end, the first token that ends the same beginning."""
    first: dict[tuple[int, int], int] = {}
    found: list[int] = []
    for sentence in sentences:
        origin = -1
        for token in sentence:
            found.append(origin := first.setdefault((origin, token), len(found)))
    return np.array(found)


def ragged(counts: Integers) -> tuple[Integers, Integers]:
    """For runs of these lengths that lie end to end: each item's run, and its place in that run."""
    run_N = np.repeat(np.arange(len(counts)), counts)
    return run_N, np.arange(len(run_N)) - (np.cumsum(counts) - counts)[run_N]


def _ancestors(
    grid: tuple[int, int], row_N: Integers, offset_N: Integers, parent_N: Integers
) -> NDArray[np.bool_]:
    """BSS: which new tokens of its row each one follows, itself included."""
    rows, length = grid
    ancestors_BSS = np.tile(np.eye(length, dtype=bool), (rows, 1, 1))
    for row, offset, parent in zip(row_N, offset_N, parent_N, strict=True):
        if parent >= 0:
            ancestors_BSS[row, offset] |= ancestors_BSS[row, parent]
    return ancestors_BSS


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> tuple[Tensor]:
    with fused_attention(keys.device):
        return (scaled_dot_product_attention(queries, keys, values, mask, scale=scale),)


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Attention by plain products. It also returns the logarithm of each softmax's denominator."""
    learns = queries.requires_grad or keys.requires_grad or values.requires_grad
    is_plain = softcap is None and not learns and not torch.compiler.is_compiling()
    if queries.is_cpu and is_plain and queries.dtype == torch.float32:
        return _mix_in_blocks(queries, keys, values, mask)
    if queries.is_cpu and is_plain and mask is None:
        # So many scores stay in a CPU's cache.
        parts = [_by_products(part, keys, values, None, None) for part in queries.split(_BLOCK, dim=-2)]
        mixed, log_totals = zip(*parts, strict=True)
        return torch.cat(mixed, dim=-2), torch.cat(log_totals, dim=-2)
    return _by_products(queries, keys, values, mask, softcap)


def _by_products(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    scores = queries @ keys.mT
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        scores = scores + mask.to(scores.dtype)
    weights = scores.softmax(dim=-1)
    # Any weight is exp(its score) / the denominator. A text's first token always gets a fair one.
    score, weight = (x[..., :1] if mask is None else x.amax(dim=-1, keepdim=True) for x in (scores, weights))
    return weights @ values, score.float() - weight.float().log()


def _mix_in_blocks(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The CPU's fused kernel gives that logarithm too, but no gradient for it."""
    batched = (x.view(-1, *x.shape[-3:]) for x in (queries, keys, values))
    mixed, log_total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *batched, attn_mask=None if mask is None else mask.float(), scale=1.0
    )
    rows = queries.shape[:-1]
    return mixed.reshape(*rows, -1), log_total.reshape(*rows, 1)
