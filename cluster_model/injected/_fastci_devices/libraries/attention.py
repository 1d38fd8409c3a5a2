"""Attention for flash-attn and Transformer Engine. It keeps no scores for backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from _fastci_devices.libraries.use import values_of

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Attention:
    """On tensors of (batch, position, head, feature)."""

    scale: float | None = None
    dropout: float = 0.0
    window: Sequence[int] = (-1, -1)  # how many keys a query sees on each side; negative for all
    aligns_ends: bool = True  # whether the last query is at the last key, or the first at the first
    softcap: float = 0.0
    slopes: Tensor | None = None  # of ALiBi, by head or by batch and head
    hidden: Tensor | None = None  # like the scores, or fit to be broadcast to them
    positions: Tensor | None = None  # of the queries among the keys, if they are not in a row

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The result, and each query's log-sum-exp by (batch, head, position)."""
        return _Recomputed.apply(self, query, key, value, bias)  # type: ignore[no-any-return, no-untyped-call]

    def packed(
        self, tensors: Sequence[Tensor], query_starts: Tensor, key_starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For sequences that lie end to end, with no dimension for the batch."""
        query, key, value = tensors
        spans = (pairwise(values_of(each)) for each in (query_starts, key_starts))
        parts = [
            self(query[None, a:b], key[None, c:d], value[None, c:d])
            for (a, b), (c, d) in zip(*spans, strict=True)
        ]
        result, totals = torch.cat([r[0] for r, _ in parts]), torch.cat([t[0] for _, t in parts], 1)
        unused = len(query) - len(result)
        pad = torch.nn.functional.pad
        return pad(result, (0, 0, 0, 0, 0, unused)), pad(totals, (0, unused))

    def compute(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        queries, keys, values = (
            each.transpose(1, 2).float().repeat_interleave(query.size(2) // each.size(2), 1)
            for each in (query, key, value)
        )
        places = self.positions
        if places is None:
            places = torch.arange(query.size(1), device=query.device)
            places = places + (key.size(1) - query.size(1)) * self.aligns_ends
        scale = query.size(3) ** -0.5 if self.scale is None else self.scale
        results, totals = [], []
        for start in range(0, max(query.size(1), 1), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            scores = self._masked(queries[:, :, rows] @ keys.mT * scale, places[rows], rows, bias)
            is_blind = scores.isneginf().all(3, keepdim=True)
            scores = scores.masked_fill(is_blind, 0)
            weights = scores.softmax(3).masked_fill(is_blind, 0)
            results.append(torch.nn.functional.dropout(weights, self.dropout) @ values)
            totals.append(scores.logsumexp(3).masked_fill(is_blind[..., 0], torch.inf))
        result = torch.cat(results, 2).transpose(1, 2).to(query.dtype).contiguous()
        return result, torch.cat(totals, 2)

    def _masked(self, scores: Tensor, places: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        ahead = torch.arange(scores.size(3), device=scores.device) - places[:, None]
        if self.softcap > 0:
            scores = (scores / self.softcap).tanh() * self.softcap
        if self.slopes is not None:
            scores = scores - self.slopes[..., None, None] * ahead.abs()
        if bias is not None:
            scores = scores + bias[..., rows, :]
        if self.hidden is not None:
            hidden = self.hidden[..., rows, :] if self.hidden.size(-2) > 1 else self.hidden
            scores = scores.masked_fill(hidden, -torch.inf)
        for side, reach in zip((-ahead, ahead), self.window, strict=True):
            if reach >= 0:
                scores = scores.masked_fill(side > reach, -torch.inf)
        return scores


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, *operands: Any) -> tuple[Tensor, Tensor]:
        ctx.attention = attention
        ctx.random_state = torch.cuda.get_rng_state() if attention.dropout else None
        ctx.save_for_backward(*operands)
        with torch.autocast("cuda", enabled=False):
            result, totals = attention.compute(*operands)
        ctx.mark_non_differentiable(totals)
        return result, totals

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        operands: list[Any] = [
            t if t is None else t.detach().requires_grad_() for t in ctx.saved_tensors
        ]
        state = torch.cuda.get_rng_state()
        if ctx.random_state is not None:
            torch.cuda.set_rng_state(ctx.random_state)
        with torch.enable_grad(), torch.autocast("cuda", enabled=False):
            result, _ = ctx.attention.compute(*operands)
        torch.cuda.set_rng_state(state)
        given = [each for each in operands if each is not None]
        found = torch.autograd.grad(result, given, gradients[0])
        return None, *found, *[None] * (len(operands) - len(given))
