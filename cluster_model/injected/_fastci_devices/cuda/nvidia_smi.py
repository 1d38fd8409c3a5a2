"""Stands in for the `nvidia-smi` command: its listing, its queries and its matrix of links."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable

from _fastci_devices import device_properties
from _fastci_devices.device_properties import Model

_GPUS_IN_A_SERVER = 8
_UNITS = {"memory": "MiB", "utilization": "%", "power": "W"}
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}


def _fields(index: int, gpus: int, model: Model) -> dict[str, object]:
    return {
        "index": index,
        "count": gpus,
        "name": model.name,
        "uuid": device_properties.uuid_of(index),
        "pci.bus_id": device_properties.BUS_FORMAT % (index + 1),
        "driver_version": device_properties.DRIVER_VERSION,
        "compute_cap": "{}.{}".format(*model.capability),
        "compute_mode": "Default",
        "mig.mode.current": "Disabled",
        "memory.total": model.memory >> 20,
        "memory.free": model.memory >> 20,
        "memory.used": 0,
        "utilization.gpu": 0,
        "utilization.memory": 0,
    }


def _query(names: list[str], rows: Iterable[dict[str, object]], style: list[str]) -> None:
    names = [_ALIASES.get(name, name) for name in names]
    units = [_UNITS.get(name.partition(".")[0]) for name in names]
    if "noheader" not in style:
        print(", ".join(f"{n} [{u}]" if u else n for n, u in zip(names, units, strict=True)))
    for row in rows:
        cells = (
            f"{row[name]} {unit}" if unit and name in row and "nounits" not in style else None
            for name, unit in zip(names, units, strict=True)
        )
        values = (row.get(name, "[N/A]") for name in names)
        print(", ".join(str(cell or value) for cell, value in zip(cells, values, strict=True)))


def _links(gpus: int, nvlinks: int) -> None:
    print("".join(f"\tGPU{index}" for index in range(gpus)))
    for row in range(gpus):
        kinds = (
            f"NV{nvlinks}" if row // _GPUS_IN_A_SERVER == column // _GPUS_IN_A_SERVER else "SYS"
            for column in range(gpus)
        )
        print(f"GPU{row}", *(" X " if n == row else kind for n, kind in enumerate(kinds)), sep="\t")


def main(gpus: int, model_name: str, words: list[str]) -> int:
    """Like the real one, it ignores CUDA_VISIBLE_DEVICES."""
    model = device_properties.MODELS[model_name]
    parser = argparse.ArgumentParser("nvidia-smi", description="Describes simulated GPUs.")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="csv")
    options, others = parser.parse_known_args(words)
    named = options.id.split(",") if options.id else map(str, range(gpus))
    indices = [device_properties.index_of(name.strip(), gpus) for name in named]
    if -1 in indices:
        print("No devices were found")
        return 6
    if others[:2] == ["topo", "-m"]:
        _links(gpus, model.nvlinks)
    elif others and others != ["--version"]:
        print(f"This needs a real GPU: nvidia-smi {' '.join(others)}", file=sys.stderr)
        return 3
    elif query := options.query_gpu or options.query_compute_apps:
        rows = (_fields(index, gpus, model) for index in indices if options.query_gpu)
        _query(query.replace(" ", "").split(","), rows, options.format.replace(" ", "").split(","))
    else:
        if not options.list_gpus:
            driver, cuda = device_properties.DRIVER_VERSION, device_properties.CUDA_VERSION
            print(f"NVIDIA-SMI {driver}  Driver Version: {driver}  CUDA Version: {cuda}")
        for index in indices:
            uuid = device_properties.uuid_of(index)
            print(f"GPU {index}: {model.name} (UUID: {uuid})")
    return 0
