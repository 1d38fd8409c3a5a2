"""Settings: the defaults, then `[tool.fastci]` in pyproject.toml, then the command line."""

from argparse import Namespace
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
import tomli

from fastci_action.errors import UserError

LONGEST_TEST_SECONDS = 1800  # unless test-timeout is set
_LARGEST_FILE = 4 << 20
Seconds = Annotated[float, msgspec.Meta(gt=0)]
_Cluster = Literal["auto", "sim", "off"]
_Blame = Literal["base", "flaky"]
_Change = Literal["numerics", "traffic", "memory", "host-sync"]
_Library = Literal["apex", "flash-attn", "transformer-engine"]
_GpuModel = Literal["a100", "h100", "b200"]
_CHOICES = {
    "cluster": get_args(_Cluster),
    "allow-failures": get_args(_Blame),
    "fail-on": get_args(_Change),
    "stand-ins": get_args(_Library),
    "gpu-model": get_args(_GpuModel),
}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    python: str | None = None
    pytest_args: tuple[str, ...] = ()
    launcher: str = ""
    commands: dict[str, str] = msgspec.field(default_factory=dict)
    drift: tuple[str, ...] = ()
    cluster: _Cluster = "auto"
    gpus: Annotated[int, msgspec.Meta(ge=1)] = 8
    fork_ranks: bool = True
    hasten: bool = True
    store: str = ".fastci"
    prune: bool = True
    reduce: bool = True
    test_timeout: Seconds | None = None  # by the recorded time
    calibration_budget: Seconds | None = None
    knobs: tuple[str, ...] = ()
    pinned_knobs: tuple[str, ...] = ()
    jobs: Annotated[int, msgspec.Meta(ge=0)] = 0  # every core
    fail_fast: bool = False
    budget: Seconds | None = None
    confirm: bool = True
    allow_failures: tuple[_Blame, ...] = ()
    topology: str | None = None
    gpu_model: _GpuModel = "a100"
    stand_ins: tuple[_Library, ...] | None = None  # those that the project asks for
    check_training: bool = True
    fail_on: tuple[_Change, ...] = ()


_NAMES = Settings.__struct_encode_fields__


def _hint(mistyped: str) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(mistyped.lower(), _NAMES, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {', '.join(_NAMES)}."


def load_settings(folder: Path, arguments: Namespace | None = None) -> Settings:
    file = folder / "pyproject.toml"
    if file.is_file() and file.stat().st_size > _LARGEST_FILE:
        raise UserError(f"{file} is larger than the limit of {_LARGEST_FILE >> 20} MiB")
    try:
        table = tomli.loads(file.read_text(encoding="utf-8-sig")) if file.is_file() else {}
        tools = msgspec.convert(table.get("tool", {}), dict[str, object])
        own = msgspec.convert(tools.get("fastci", {}), dict[str, object])
        for name in own:
            if name not in _NAMES:
                raise UserError(f"[tool.fastci] in {file} has no setting {name!r}. {_hint(name)}")
        settings = msgspec.convert(own, Settings)
    except msgspec.ValidationError as error:
        choices = [
            each for name in _CHOICES if f"$.{name}" in str(error) for each in _CHOICES[name]
        ]
        hint = f". There are: {', '.join(choices)}." if choices else ""
        raise UserError(f"[tool.fastci] in {file}: {error}{hint}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not TOML in UTF-8: {error}") from error

    given = vars(arguments or Namespace())
    if (gpus := given.get("gpus")) is not None and gpus < 1:
        raise UserError(f"cannot simulate {gpus} GPUs; for none, pass --cluster off")
    overrides = {name: given.get(name) for name in Settings.__struct_fields__}
    overrides["pytest_args"] = tuple(given.get("passed_on") or ()) or None
    overrides["store"] = given.get("store") and str(given["store"])
    return msgspec.structs.replace(
        settings, **{name: value for name, value in overrides.items() if value is not None}
    )
