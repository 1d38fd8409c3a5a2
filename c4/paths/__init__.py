"""C4P: plans which path each connection takes, where ECMP would leave it to a hash."""

from c4.paths._flows import Flow, Link, Path, Route, ecmp
from c4.paths._planner import Planner, Probe

__all__ = ["Flow", "Link", "Path", "Planner", "Probe", "Route", "ecmp"]
