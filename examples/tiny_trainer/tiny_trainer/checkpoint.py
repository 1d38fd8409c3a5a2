"""Saves a run, so that it can go on after a fault."""

from pathlib import Path

import torch

from tiny_trainer import data_parallel


def save(path: Path, step: int, *parts) -> None:
    """Written aside and then renamed, so the file always holds a whole checkpoint."""
    if data_parallel.rank() == 0:
        partial = path.with_name(f"{path.name}.partial")
        torch.save({"step": step, "states": [part.state_dict() for part in parts]}, partial)
        partial.replace(path)


def load(path: Path, *parts) -> int:
    """Returns how many steps are done."""
    if not path.exists():
        return 0
    saved = torch.load(path, map_location="cpu")
    for part, state in zip(parts, saved["states"], strict=True):
        part.load_state_dict(state)
    return saved["step"]
