"""Sorts the tokens of a mixture of experts by expert, and back. The map of rows is opaque."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from _fastci_devices.libraries import use


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """The map has each row's place among the pairs of expert and token."""
    use.note("transformer-engine")
    use.require(
        inp.is_cuda and routing_map.is_cuda, "TransformerEngine needs CUDA.", AssertionError
    )
    use.refuse("moe_permute", map_of_indices=map_type != "mask")
    is_routed = routing_map.T.flatten().bool()
    count = num_out_tokens if num_out_tokens >= 0 else int(is_routed.sum())
    places = is_routed.byte().argsort(descending=True, stable=True)[:count]
    return inp[places % len(inp)], places


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    permuted, places = moe_permute(inp, routing_map, num_out_tokens)
    return permuted, probs.T.flatten()[places], places


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
) -> Tensor:
    use.refuse("moe_unpermute", map_of_indices=map_type != "mask")
    shape, rows = restore_shape or inp.shape, inp.float()
    if merging_probs is not None:
        rows = rows * merging_probs.T.flatten()[row_id_map, None]
    return rows.new_zeros(*shape).index_add(0, row_id_map % max(shape[0], 1), rows).to(inp.dtype)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    use.note("transformer-engine")
    chunks = torch.split(inp, use.values_of(split_sizes))
    return torch.cat([chunks[each] for each in use.values_of(sorted_index)])


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, ...]:
    return tuple(moe_sort_chunks_by_index(each, split_sizes, sorted_index) for each in (inp, probs))
