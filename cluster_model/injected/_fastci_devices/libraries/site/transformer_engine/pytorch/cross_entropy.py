"""Cross entropy over a vocabulary that is split among ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from _fastci_devices.libraries import use


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> Tensor:
    use.note("transformer-engine")
    loss: Tensor = _CrossEntropy.apply(inp, target, label_smoothing, dist_process_group, ignore_idx)  # type: ignore[no-untyped-call]
    return loss.sum() / (target != ignore_idx).sum() if reduce_loss else loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, smoothing: float, group: Any, ignored: int
    ) -> Tensor:
        ranks, rank = (group.size(), group.rank()) if group else (1, 0)
        width, scores = logits.size(-1), logits.float()
        is_target = torch.arange(width, device=logits.device) + rank * width == target[..., None]
        wanted = is_target * (1 - smoothing) + smoothing / (width * ranks)
        parts = torch.stack(
            [scores.logsumexp(-1), scores.where(wanted > 0, 0).mul(wanted).sum(-1)]
        )[None]
        if ranks > 1:
            own, parts = parts, parts.new_empty(ranks, *parts.shape[1:])
            dist.all_gather_into_tensor(parts, own, group)
        totals, counts = parts[:, 0].logsumexp(0), target != ignored
        slopes = ((scores - totals[..., None]).exp() - wanted) * counts[..., None]
        ctx.save_for_backward(slopes.to(logits.dtype))
        return (totals - parts[:, 1].sum(0)) * counts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        return (slopes * gradients[0][..., None]).to(slopes.dtype), None, None, None, None
