"""Which calls are collectives, by their names or by what the functions behind them do."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from fastci_hooks.collectives.scopes import (
    FUNCTIONS,
    Scope,
    calls_in,
    last_name,
    statements_in,
)

# Those of torch.distributed, and the place of `group` among their arguments.
GROUP_PLACES = {
    **dict.fromkeys(("barrier", "monitored_barrier"), 0),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_object"), 2),
    **dict.fromkeys(("all_reduce", "all_to_all", "broadcast", "broadcast_object_list"), 2),
    **dict.fromkeys(("gather", "gather_object", "scatter", "scatter_object_list"), 3),
    **dict.fromkeys(("reduce", "reduce_scatter", "reduce_scatter_tensor"), 3),
    "all_to_all_single": 4,
}
_LIKE_TORCH = re.compile(r"(torch\.distributed(\.distributed_c10d)?|deepspeed\.comm|dist)\.\w+")
# These involve every rank, unless a keyword says otherwise.
_OF_ALL_RANKS = re.compile(
    r"""(torch\.distributed|deepspeed\.comm|dist)\.(\w+\.)*
        (init_process_group|new_group|new_subgroups|init_device_mesh|FullyShardedDataParallel)
    | torch\.distributed\.checkpoint\.(\w+\.)*(save|async_save|load)
    | torch\.nn\.parallel\.(distributed\.)?DistributedDataParallel
    | horovod\.torch\.(allreduce_?|allgather(_object)?|broadcast(_\w*)?|alltoall|barrier)
    | (.*[._])?(accelerator|accelerate\.utils)\.
        (gather|gather_object|reduce|broadcast|broadcast_object_list|pad_across_processes)
    | (.*[._])?(fabric|strategy)\.(all_gather|all_reduce|barrier|broadcast)
    | (.*[._])?(fabric\.save|trainer\.save_checkpoint|engine\.save_checkpoint)
    | (.*\.)?(wait_for_everyone|gather_for_metrics)""",
    re.VERBOSE,
)
# These are collectives on any object, but of a group that the call does not show.
_OF_SOME_GROUP = re.compile(r".*\.(all_reduce|all_gather|reduce_scatter|all_to_all|full_tensor)")
_GROUP_KEYWORDS = ("group", "process_group", "process_set", "device_mesh", "sync_dist_group")
_LOCAL_KEYWORDS = ("no_dist", "use_local_synchronization", "rank_zero_only")
# Code under such a condition runs in every job of several ranks.
_IS_DISTRIBUTED = re.compile(r"is_initialized|is_available|world_size|is_dist|\bdistributed$")
_DEEPEST = 3  # calls between a rank check and a collective


class Collective(NamedTuple):
    name: str
    group: ast.expr | None  # None for all ranks
    is_certain: bool = True  # False if a function on the way to it may leave it out


@cache
def issued_by(call: ast.Call, scope: Scope, depth: int = _DEEPEST) -> tuple[Collective, ...]:
    if known := collective(call, scope):
        return (known,)
    callee = scope.definition_of(call.func) if depth else None
    if not callee or not isinstance(callee.node, FUNCTIONS):
        return ()
    certain = set(_always_run(callee.node.body))
    found = (
        each._replace(is_certain=each.is_certain and statement in certain)
        for statement in callee.statements
        for inner in calls_in(statement)
        for each in issued_by(inner, callee, depth - 1)
    )
    return tuple(dict.fromkeys(found))


def collective(call: ast.Call, scope: Scope) -> Collective | None:
    path = scope.qualified(call.func)
    keywords = {each.arg: each.value for each in call.keywords}
    if any(is_true(keywords.get(each)) for each in _LOCAL_KEYWORDS):
        return None
    groups = [keywords[each] for each in (*_GROUP_KEYWORDS, None) if each in keywords]
    groups += [each for each in call.args if isinstance(each, ast.Starred)]
    name = path.rpartition(".")[2]
    if _LIKE_TORCH.fullmatch(path) and name in GROUP_PLACES:
        groups += call.args[GROUP_PLACES[name] :]
    elif _OF_ALL_RANKS.fullmatch(path) or is_true(keywords.get("sync_dist")):
        pass
    elif _OF_SOME_GROUP.fullmatch(path) and not scope.definition_of(call.func):
        groups.append(call.func)
    else:
        return None
    is_world = not groups or re.search(r"^None$|\bWORLD$", ast.unparse(groups[0]))
    return Collective(name, None if is_world else groups[0])


def starts_work(call: ast.Call, scope: Scope) -> bool:
    """Whether it returns a handle to wait for."""
    if any(each.arg == "async_op" and is_true(each.value) for each in call.keywords):
        return last_name(call) in GROUP_PLACES or bool(collective(call, scope))
    is_transfer = last_name(call) in ("isend", "irecv", "batch_isend_irecv")
    return is_transfer and bool(_LIKE_TORCH.fullmatch(scope.qualified(call.func)))


def is_true(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is True


def _always_run(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        if isinstance(statement, ast.If) and _asks_if_distributed(statement.test):
            yield from _always_run(statement.body + statement.orelse)
            continue
        if isinstance(statement, ast.With | ast.For | ast.Try):
            yield from _always_run(statement.body)
        if any(isinstance(each, ast.Return | ast.Continue) for each in statements_in([statement])):
            return


def _asks_if_distributed(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return all(map(_asks_if_distributed, test.values))
    return bool(_IS_DISTRIBUTED.search(ast.unparse(test)))
