"""The router of a mixture of experts, on logits of (token, expert)."""

from __future__ import annotations

import torch
from torch import Tensor

from _fastci_devices.libraries import use


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The weights, which are 0 for an expert that is not chosen, and the choice."""
    is_late = score_function == "softmax" and not use_pre_softmax
    scores = logits.float() if is_late else _scores(logits, score_function)
    merits = scores if expert_bias is None else scores + expert_bias
    if num_groups and group_topk:
        groups = torch.unflatten(merits, 1, (num_groups, -1))
        is_open = _best(groups.topk(topk // group_topk).values.sum(2), group_topk)
        merits = groups.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
    is_chosen = _best(merits, topk)
    weights = (
        scores.masked_fill(~is_chosen, -torch.inf).softmax(1) if is_late else scores * is_chosen
    )
    if score_function == "sigmoid" and topk > 1:
        weights = _shares(weights)
    return (weights * (scaling_factor or 1)).to(logits.dtype), is_chosen


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str
) -> tuple[Tensor, Tensor]:
    scores = _shares(_scores(logits, score_function))
    return _best(scores, topk), scores


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int,
    num_experts: int,
    topk: int,
    coeff: float,
) -> Tensor:
    use.note("transformer-engine")
    return (probs.sum(0) * tokens_per_expert).sum() * (
        num_experts * coeff / (topk * total_num_tokens**2)
    )


def _scores(logits: Tensor, function: str) -> Tensor:
    use.note("transformer-engine")
    use.require(
        function in ("softmax", "sigmoid"),
        "score_function must be softmax or sigmoid for router fusion",
    )
    return logits.float().softmax(1) if function == "softmax" else logits.float().sigmoid()


def _best(merits: Tensor, count: int) -> Tensor:
    return torch.zeros_like(merits, dtype=torch.bool).scatter(1, merits.topk(count).indices, True)


def _shares(weights: Tensor) -> Tensor:
    return weights / (weights.sum(1, keepdim=True) + 1e-20)
