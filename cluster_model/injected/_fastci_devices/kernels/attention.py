"""The mathematics of fused attention, on tensors of (batch, position, head, feature)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from _fastci_devices.libraries.use import values_of


@dataclass
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    query_starts: Tensor | None  # of sequences that are packed end to end, and then their end
    key_starts: Tensor | None
    scale: float | None
    dropout: float
    seed: Tensor
    # How many keys a query sees on each side of its own position. Negative for all.
    left: int
    right: int
    aligns_ends: bool  # whether the last query is at the last key, or the first at the first
    bias: Tensor | None = None

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result, and each query's log-sum-exp: (batch, head, position), -inf with no key."""
        query, key, value = self._operands()
        result = query.new_zeros(*query.shape[:3], value.size(3))
        totals = query.new_zeros(query.shape[:3])
        for rows, columns, scores, kept in self._blocks(query, key):
            totals[:, :, rows] = scores.logsumexp(3)
            weights = _weights(scores, totals[:, :, rows])
            result[:, :, rows] = (weights * kept) @ value[:, :, columns]
        return result.transpose(1, 2).to(self.query.dtype).contiguous(), totals

    def backward(
        self, d_result: Tensor, result: Tensor, totals: Tensor
    ) -> tuple[list[Tensor], Tensor | None]:
        """For the query, key, value and bias. Ring attention passes the totals of all its keys."""
        query, key, value = self._operands()
        d_query, d_key, d_value = (torch.zeros_like(each) for each in (query, key, value))
        d_result, d_bias = d_result.transpose(1, 2).float(), None
        means = (d_result * result.transpose(1, 2)).sum(3, keepdim=True)
        for rows, columns, scores, kept in self._blocks(query, key):
            weights, d_rows = _weights(scores, totals[:, :, rows]), d_result[:, :, rows]
            d_scores = weights * (d_rows @ value[:, :, columns].mT * kept - means[:, :, rows])
            d_query[:, :, rows] = d_scores @ key[:, :, columns] * self._factor()
            d_key[:, :, columns] = d_scores.mT @ query[:, :, rows] * self._factor()
            d_value[:, :, columns] = (weights * kept).mT @ d_rows
            if self.bias is not None:
                d_bias = d_scores.to(self.bias.dtype)
        pairs = (d_query, self.query), (d_key, self.key), (d_value, self.value)
        return [_gradient_for(*pair) for pair in pairs], d_bias

    def sequences(self) -> list[tuple[slice, slice]]:
        """The queries and the keys of each."""
        if self.query_starts is None or self.key_starts is None:
            return [(slice(0, self.query.size(1)), slice(0, self.key.size(1)))]
        spans = (pairwise(values_of(each)) for each in (self.query_starts, self.key_starts))
        return [(slice(*rows), slice(*columns)) for rows, columns in zip(*spans, strict=True)]

    def _factor(self) -> float:
        return self.query.size(3) ** -0.5 if self.scale is None else self.scale

    def _operands(self) -> list[Tensor]:
        """In float32, heads first, and with a head of keys and values for each of queries."""
        return [
            each.transpose(1, 2).float().repeat_interleave(self.query.size(2) // each.size(2), 1)
            for each in (self.query, self.key, self.value)
        ]

    def _blocks(
        self, query: Tensor, key: Tensor
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
        """Each sequence, its scores, and what dropout multiplies its weights by."""
        generator = torch.Generator(query.device)
        if self.dropout:
            generator.manual_seed(values_of(self.seed.reshape(1))[0])
        for rows, columns in self.sequences():
            scores = query[:, :, rows] @ key[:, :, columns].mT * self._factor()
            if self.bias is not None:
                scores += self.bias
            scores.masked_fill_(~self._visible(scores), -torch.inf)
            kept: Tensor | float = 1.0
            if self.dropout:
                share = 1 - self.dropout
                kept = torch.empty_like(scores).bernoulli_(share, generator=generator) / share
            yield rows, columns, scores, kept

    def _visible(self, scores: Tensor) -> Tensor:
        visible = scores.new_ones(scores.shape[2:], dtype=torch.bool)
        diagonal = scores.size(3) - scores.size(2) if self.aligns_ends else 0
        if self.left >= 0:
            visible.triu_(diagonal - self.left)
        if self.right >= 0:
            visible.tril_(diagonal + self.right)
        return visible


def _weights(scores: Tensor, totals: Tensor) -> Tensor:
    return (scores - totals.masked_fill(totals.isneginf(), 0).unsqueeze(3)).exp()


def _gradient_for(gradient: Tensor, operand: Tensor) -> Tensor:
    shared = torch.unflatten(gradient, 1, (operand.size(2), -1)).sum(2)
    return shared.transpose(1, 2).to(operand.dtype).contiguous()
