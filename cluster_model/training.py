"""Estimates the training of a dense decoder, from its collectives on a simulated fabric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from cluster_model.fabric import Call, Choice, Ecmp, Fabric
from cluster_model.topology import Design
from forestcoll import Topology

__all__ = ["Estimate", "Training", "Workload"]

_BYTES = 2  # of a weight, a gradient or an activation
_WIDTH_PER_LAYER = 128  # the shape of GPT-3, for a model whose own is not given
# A smaller cluster might fit on one switch, and so lose its oversubscription.
_FEWEST_BUILT = 512
# ForestColl connects each GPU to every other server of its group, and each connection is routed.
_MOST_CONNECTIONS = 2**17


@dataclass(frozen=True)
class Workload:
    """Ranks are laid out as Megatron-LM does: tensor-parallel first, then data, then pipeline."""

    gpus: int
    parameters: float
    tokens: float
    tensor: int = 1
    pipeline: int = 1
    sharded: bool = False  # weights are gathered layer by layer, as in FSDP
    batch_tokens: float = 4 * 2**20
    sequence: int = 2048
    layers: int | None = None
    tflops: float = 140  # what a GPU achieves while it computes
    overlap: float = 0  # the share of computing that can hide data-parallel traffic

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.name not in ("sharded", "overlap")):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e30:
                raise ValueError(f"{name} is {value}, not a positive number")
        if not 0 <= self.overlap <= 1:
            raise ValueError(f"overlap is {self.overlap}, not from 0 to 1")
        if self.gpus % (self.tensor * self.pipeline):
            raise ValueError(
                f"{self.gpus} GPUs cannot be divided into replicas of "
                f"{self.tensor} (tensor) x {self.pipeline} (pipeline)"
            )
        if self.batch_tokens < self.data * self.sequence:
            raise ValueError(
                f"a batch of {self.batch_tokens:,.0f} tokens does not give each of "
                f"{self.data} replicas a sequence of {self.sequence}"
            )
        if self.depth < self.pipeline:
            raise ValueError(f"{self.depth} layers cannot fill {self.pipeline} pipeline stages")

    @property
    def data(self) -> int:
        return self.gpus // (self.tensor * self.pipeline)

    @property
    def depth(self) -> int:
        """A layer has 12 x width x width parameters."""
        usual = (self.parameters / 12 / _WIDTH_PER_LAYER**2) ** (1 / 3)
        return self.layers or max(1, round(usual))

    @property
    def micro_batches(self) -> float:
        """A pipeline takes one sequence at a time."""
        return self.batch_tokens / self.data / self.sequence if self.pipeline > 1 else 1


@dataclass(frozen=True)
class Estimate:
    """Simulated. The seconds are those of one step, and its five parts add up to it."""

    step_s: float
    compute_s: float
    tensor_s: float
    pipeline_s: float
    bubble_s: float
    data_s: float  # what computing does not hide
    days: float
    east_west_bytes: float  # that leave a server in one step, over the whole cluster


class _Cost(NamedTuple):
    seconds: float
    east_west: float


class Training:
    """Simulates the first servers' groups, all of one kind at once. The rest are taken as alike."""

    def __init__(self, cluster: Design | Topology, workload: Workload) -> None:
        self._work = work = workload
        stage = work.tensor * work.data
        if isinstance(cluster, Design):
            is_regular = cluster.clos(work.gpus) and not cluster.links
            enough = max(2 * stage, _FEWEST_BUILT) if is_regular else work.gpus
            cluster = cluster.build(min(work.gpus, enough))
        self._fabric = Fabric(cluster)
        span = min(work.gpus, self._fabric.gpus_per_server)
        stages = math.ceil(span / stage)
        self._tensor_groups = [range(at, at + work.tensor) for at in range(0, span, work.tensor)]
        self._data_groups = [
            range(first + slot, first + stage, work.tensor)
            for first in range(0, stages * stage, stage)
            for slot in range(work.tensor)
        ]
        senders = range(min(stages, work.pipeline - 1) * stage)
        self._neighbours = [(gpu, gpu + stage) for gpu in senders]

    @property
    def fits_forestcoll(self) -> bool:
        """Whether its schedules are small enough to simulate."""
        stage = self._work.tensor * self._work.data
        servers = min(self._work.data, stage / self._fabric.gpus_per_server)
        return stage * servers <= _MOST_CONNECTIONS

    def estimate(self, algorithm: Choice = "forestcoll", ecmp: Ecmp | None = None) -> Estimate:
        work = self._work
        if algorithm == "forestcoll" and not self.fits_forestcoll:
            raise ValueError(f"ForestColl is not simulated on {work.data} replicas")

        def cost(
            operation: str, groups: Sequence[Sequence[int]], total: int, size: float, times: float
        ) -> _Cost:
            """Of `total` groups in the cluster, of which `groups` are simulated."""
            jobs = [[Call(operation, group, size, None, algorithm)] for group in groups]
            run = self._fabric.run(jobs, ecmp=ecmp)
            return _Cost(times * run.seconds, times * run.east_west * total / max(len(groups), 1))

        layers, micro = work.depth / work.pipeline, work.micro_batches
        width = math.sqrt(work.parameters / 12 / work.depth)
        activations = _BYTES * width * work.batch_tokens / work.data / micro
        shards = work.tensor * work.pipeline
        weights = _BYTES * work.parameters / shards
        # Attention and the MLP each reduce once on the way forward and once on the way back.
        groups = self._tensor_groups, work.gpus // work.tensor
        tensor = cost("all_reduce", *groups, activations, 4 * layers * micro)
        pairs = self._neighbours, work.gpus - work.gpus // work.pipeline
        pipeline = cost("send_recv", *pairs, activations / work.tensor, 2 * micro)
        if work.sharded:
            # Weights are gathered for either pass, and scattering the gradients costs as much.
            data = cost("all_gather", self._data_groups, shards, weights / layers, 3 * layers)
        else:
            data = cost("all_reduce", self._data_groups, shards, weights, 1)

        compute = 6 * work.parameters * work.batch_tokens / (work.gpus * work.tflops * 1e12)
        bubble = (compute + tensor.seconds + pipeline.seconds) * (work.pipeline - 1) / micro
        exposed = max(0, data.seconds - work.overlap * compute)
        parts = compute, tensor.seconds, pipeline.seconds, bubble, exposed
        days = sum(parts) * work.tokens / work.batch_tokens / 86_400
        east_west = tensor.east_west + pipeline.east_west + data.east_west
        return Estimate(sum(parts), *parts, days, east_west)
