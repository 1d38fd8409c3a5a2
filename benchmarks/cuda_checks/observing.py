"""Runs each variant of each call on a device, and notes what it raises."""

import json
import os
import signal
from collections import defaultdict

import torch
from calls import variants
from table import CRASH
from torch.utils._pytree import tree_leaves


def observe(calls, device):
    """By operator, a dictionary for each call: from a variant's label to its outcome."""
    rows = []
    while rows[-1:] != ["end"]:
        new = _rows_of_a_child(calls, device, *rows[-1][:2] if rows else (0, -1))
        if not new:
            raise RuntimeError(f"cannot go on after {rows[-1:]}")
        rows += new
    outcomes = defaultdict(dict)
    for number, _, label, outcome in rows[:-1]:
        outcomes[number][label] = outcome
    seen = defaultdict(list)
    for number, call in enumerate(calls):
        seen[call.operator].append(outcomes[number])
    return seen


def _rows_of_a_child(calls, device, first, done):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _work(calls, device, os.fdopen(writer, "w", buffering=1), first, done)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as log:
        rows = [json.loads(line) for line in log]
    os.waitpid(child, 0)
    return rows


def _work(calls, device, log, first, done):
    for number, call in list(enumerate(calls))[first:]:
        for step, (label, make) in enumerate(variants(call, device)):
            if number > first or step > done:
                print(json.dumps([number, step, label, CRASH]), file=log)
                signal.alarm(10)
                torch._C._set_deterministic_algorithms(label == "deterministic")
                outcome, fault = _outcome(make), device == "cuda" and _fault()
                print(json.dumps([number, step, label, fault or outcome]), file=log)
                if fault:
                    return
    print(json.dumps("end"), file=log)


def _outcome(make):
    """The types of the results, or an error's text."""
    try:
        results = tree_leaves(make().run())
    except Exception as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return [str(each.dtype).removeprefix("torch.") for each in results if torch.is_tensor(each)]


def _fault():
    """Of a kernel that has run. After one, the process cannot use the GPU again."""
    try:
        return torch.cuda.synchronize()
    except RuntimeError as error:
        return f"In a kernel: {str(error).splitlines()[0]}"


def operators_with(key, *, without=None):
    has, reaches = (
        torch._C._dispatch_has_kernel_for_dispatch_key,
        torch._C._dispatch_has_computed_kernel_for_dispatch_key,
    )
    return sorted(
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has(name, key) and not (without and reaches(name, without))
    )
