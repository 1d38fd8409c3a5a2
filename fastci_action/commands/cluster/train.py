"""Estimate step time, training days and east-west traffic, with rings beside ForestColl."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from cluster_model.training import Training, Workload
from fastci_action.commands.cluster._network import add_hashing, cluster_of, hashings
from fastci_action.commands.cluster._text import count, number, show
from fastci_action.support.text import plural

_COLUMNS = {
    "ring_ecmp": "Ring, ECMP",
    "ring_c4p": "Ring, C4P",
    "forestcoll_c4p": "ForestColl, C4P",
}
_PARTS = {
    "step_s": "Step",
    "compute_s": "  computing",
    "tensor_s": "  tensor-parallel",
    "pipeline_s": "  pipeline transfers",
    "bubble_s": "  pipeline bubble",
    "data_s": "  data-parallel",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--parameters", type=number, required=True, metavar="N", help="such as 175B")
    add("--tokens", type=number, required=True, metavar="N", help="to train on, such as 300B")
    add("--layers", type=count, metavar="N", help="(default: those of a model shaped as GPT-3)")
    add("--sharded", action="store_true", help="gather weights layer by layer, as FSDP does")
    for name, kind, meaning in (
        ("tensor", count, "GPUs that share a layer"),
        ("pipeline", count, "stages"),
        ("batch_tokens", number, "tokens in a step"),
        ("sequence", count, "tokens in a sequence"),
        ("tflops", number, "what a GPU achieves while it computes"),
        ("overlap", number, "the share of computing that can hide data-parallel traffic"),
    ):
        flag, default = "--" + name.replace("_", "-"), getattr(Workload, name)
        add(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default:,})")
    add_hashing(parser, seeds=5)


def answer(arguments: Namespace) -> dict[str, object]:
    work = Workload(**{each.name: getattr(arguments, each.name) for each in fields(Workload)})
    training = Training(cluster_of(arguments), work)
    hashes = hashings(arguments)
    hashed = sorted((training.estimate("ring", each) for each in hashes), key=lambda e: e.step_s)
    estimates = {"ring_ecmp": hashed[len(hashed) // 2], "ring_c4p": training.estimate("ring")}
    if training.fits_forestcoll:
        estimates["forestcoll_c4p"] = training.estimate("forestcoll")

    columns = estimates.values()
    show(
        f"Simulated: {work.depth} layers on {work.gpus:,} GPUs, as "
        f"{work.tensor} tensor x {work.pipeline} pipeline x {work.data:,} data",
        [
            *(
                (label, *(f"{getattr(each, part):,.3f} s" for each in columns))
                for part, label in _PARTS.items()
            ),
            ("Training", *(f"{each.days:,.2f} days" for each in columns)),
            ("East-west, a step", *(f"{each.east_west_bytes / 1e9:,.0f} GB" for each in columns)),
        ],
        [_COLUMNS[name] for name in estimates],
    )
    print(f"ECMP is the median of {plural(len(hashes), 'hash seed')}.")
    if not training.fits_forestcoll:
        print(f"ForestColl is left out: its schedule for {work.data:,} replicas is too large.")
    return {"simulated": True, "workload": work, "estimates": estimates}
