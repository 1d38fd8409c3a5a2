"""Collectives that only some ranks reach."""

import ast
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastci_hooks.collectives.findings import Finding
from fastci_hooks.collectives.forks import Fork, forks_in
from fastci_hooks.collectives.operations import Collective, collective, issued_by
from fastci_hooks.collectives.ranks import FIRST, WORLD, group_axis
from fastci_hooks.collectives.scopes import Scope, calls_in, dotted, last_name

_BARRIERS = ("barrier", "wait_for_everyone")


class _Site(NamedTuple):
    call: ast.Call
    issued: Collective
    fork: Fork
    side: str
    scope: Scope


def unmatched_collectives(module: Scope) -> Iterator[Finding]:
    lone = [site for scope in module.walk() for f in forks_in(scope) for site in _lone(f, scope)]
    for site in lone:
        is_made_good = any(_makes_good(other, site) for other in lone)
        if site.issued.is_certain and _leaves_members_out(site) and not is_made_good:
            yield Finding("rank-only-collective", site.call, _message(site), site.fork.check)


def _lone(fork: Fork, scope: Scope) -> Iterator[_Site]:
    """The collectives on one side of the fork that have no partner on the other."""

    def sites(code: Iterable[ast.AST], side: str) -> list[_Site]:
        calls = (call for each in code for call in calls_in(each))
        ordered = sorted(calls, key=lambda call: (call.lineno, call.col_offset))
        return [_Site(c, each, fork, side, scope) for c in ordered for each in issued_by(c, scope)]

    sides = sites(fork.if_true, fork.split.true), sites(fork.if_false, fork.split.false)
    can_count = fork.is_plain and all(collective(s.call, scope) for side in sides for s in side)
    for ours, theirs in (sides, sides[::-1]):
        partners = [site.issued.name for site in theirs]
        for site in ours:
            if site.issued.name not in partners:
                yield site
            elif can_count:
                partners.remove(site.issued.name)


def _makes_good(other: _Site, site: _Site) -> bool:
    """As when the first rank works before a barrier, and the others after it."""
    share_a_class = site.scope.owner is not None and other.scope.owner is site.scope.owner
    are_near = other.scope is site.scope or (share_a_class and site.issued.name in _BARRIERS)
    return are_near and other.issued.name == site.issued.name and other.side != site.side


def _leaves_members_out(site: _Site) -> bool:
    """A check often picks just the members of a group. One rank alone is no group, though."""
    group, split = site.issued.group, site.fork.split
    if group is None:
        return True
    if split.axis == WORLD:
        made = site.scope.value_of(group)
        return site.side == FIRST or not (made and last_name(made[0]) == "new_group")
    return split.axis == group_axis(group)


def _message(site: _Site) -> str:
    called, check = dotted(site.call.func).lstrip("."), site.fork.check
    is_direct = collective(site.call, site.scope)
    subject = f"`{called}`" if is_direct else f"`{called}` calls `{site.issued.name}` and"
    condition = textwrap.shorten(ast.unparse(check), 60, placeholder=" ...")
    return f"{subject} is reached by only some ranks: see `{condition}` on line {check.lineno}"
