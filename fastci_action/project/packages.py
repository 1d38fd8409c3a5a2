"""What an installed package offers, from its metadata alone."""

import csv
from importlib.metadata import PathDistribution
from pathlib import Path

_SCRIPTS = {"console_scripts", "gui_scripts"}


def top_level_modules(dist_info: str) -> tuple[str, ...]:
    """With "*" for a package that can act without being imported by name."""
    distribution = PathDistribution(Path(dist_info))
    files = [
        row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row
    ]
    names = [file.rpartition("/")[2] for file in files]
    is_plugin = any(each.group not in _SCRIPTS for each in distribution.entry_points)
    has_code = any(name.endswith(".py") and name != "__init__.py" for name in names)
    is_shared_library = not has_code and any(n.startswith("lib") and ".so" in n for n in names)
    acts_unseen = is_plugin or is_shared_library or any(name.endswith(".pth") for name in names)
    tops = {file.partition("/")[0].partition(".")[0] for file in files}
    modules = sorted(top for top in tops if top.isidentifier() and top != "__pycache__")
    return (*["*"] * (acts_unseen or not files), *modules)
