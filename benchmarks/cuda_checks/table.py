"""Turns what CUDA's and the CPU's kernels were seen to do into the rows of `cuda_table.h`.

A row needs every call to bear it out: a difference that depends on shapes or options is left out,
since a false refusal would fail a good test.
"""

import json
import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

PATH = Path(__file__).parents[2] / "cluster_model/injected/_fastci_devices/build/csrc/cuda_table.h"
HEADER = """\
// Where CUDA's kernels differ from the CPU's. `rules.h` says what a row means.
// Written by `python benchmarks/cuda_checks table` from torch {versions}: do not edit.
"""
CRASH = "crash"  # a host may trip over the values that an idle kernel left
NAMES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
    "float8_e4m3fn": "Float8_e4m3fn",
    "float8_e5m2": "Float8_e5m2",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex32": "ComplexHalf",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_WIDE = {"float32", "float64", "complex64", "complex128"}
_LACKS_TYPE = re.compile(r"not implemented for '|Tensor is not supported|support tensors of type")
_OTHER_TYPE = re.compile(r"expected scalar type|Expected \w+ to have type")
_DEVICES = re.compile(r"Expected all tensors|INTERNAL ASSERT|CUDAGuardImpl|to be true, but got")


def is_error(outcome):
    return isinstance(outcome, str)


def paired(these, those):
    """By label, both outcomes of each variant of the calls that run on both sides."""
    pairs = defaultdict(list)
    for one, other in zip(these, those, strict=True):
        if not (is_error(one["plain"]) or is_error(other["plain"])):
            for label in one.keys() & other.keys() - {"plain"}:
                if CRASH not in (one[label], other[label]):
                    pairs[label].append((one[label], other[label]))
    return dict(sorted(pairs.items()))


def rules(seen):
    """Each is (kind, text, operator, subject)."""
    for operator in seen["only on the CPU"]:
        if "_for_cpu" not in operator:  # simulated attention is made of these
            yield "absent", "", operator, ""
    for operator in seen["cuda"].keys() & seen["kernels"]:
        if not operator.startswith("_foreach_"):  # simulated as loops over other operators
            on_gpu = seen["cuda"][operator]
            both = paired(on_gpu, seen["cpu"][operator])
            # What is written is on the call's device in any case.
            written = {"out", "self"} if operator.partition(".")[0].endswith("_") else {"out"}
            of_gpu = (rule for rule in _of_gpu(paired(on_gpu, on_gpu)) if rule[2] not in written)
            for kind, text, subject in *_of_types(both), *_of_mixtures(both), *of_gpu:
                yield kind, text, operator, subject


def _of_types(both):
    for dtype, name in NAMES.items():
        pairs = both.get(f"type {dtype}", [])
        if all(is_error(gpu) and is_error(cpu) for gpu, cpu in pairs):  # say, a scale must be float
            pairs = both.get(f"mixed self {dtype} among float32", [])
        refusals = [gpu for gpu, _ in pairs if _lacks_type(gpu)]
        if refusals and all(is_error(gpu) for gpu, _ in pairs):
            if any(_lacks_type(gpu) and not is_error(cpu) for gpu, cpu in pairs):
                yield "lacks", _commonest(refusals).replace(f"'{name}'", "'{}'"), name
        elif not refusals and dtype not in _WIDE:
            results = [gpu for gpu, cpu in pairs if _lacks_type(cpu) and not is_error(gpu)]
            if results:
                types = ("{}" if each == dtype else NAMES[each] for each in results[0])
                yield "has", " ".join(types), name


def _of_mixtures(both):
    if any(is_error(gpu) for gpu, _ in both.get("type bfloat16", [])):
        return  # some argument has a type of its own
    mixed = {label: pairs for label, pairs in both.items() if re.match(r"mixed \w+ b?float", label)}
    pairs = [pair for each in mixed.values() for pair in each]
    if all(is_error(gpu) for gpu, _ in pairs) and any(
        _OTHER_TYPE.search(gpu) and not is_error(cpu) for gpu, cpu in pairs
    ):
        yield from (("same_type", "", name) for name in {label.split()[1] for label in mixed})


def _of_gpu(own):
    for label, pairs in own.items():
        errors = [gpu for gpu, _ in pairs if is_error(gpu)]
        is_always = len(errors) == len(pairs)
        match label.split():
            case ["device", argument, "scalar", "cpu", *_] if is_always:
                text = _commonest(errors)
                text = "" if _DEVICES.search(text) else text.replace("cuda:0", "{}")
                yield "no_cpu_scalar", text, argument
            case ["device", argument, "scalar", "cuda:1", *_] if not errors:
                yield "any_scalar", "", argument
            case ["deterministic"] if is_always:
                if found := re.match(r"\w+: (.*) does not have a deterministic", errors[0]):
                    yield "nondeterministic", found[1], ""


def _lacks_type(outcome):
    return is_error(outcome) and bool(_LACKS_TYPE.search(outcome))


def _commonest(errors):
    return Counter(errors).most_common(1)[0][0].partition(": ")[2]


def source(observations):
    """A rule of the oldest version holds for all before it, and one of the newest for all after."""
    by_minor = {int(seen["version"].split(".")[1]): seen for seen in observations}
    minors = defaultdict(list)
    for minor in sorted(by_minor):
        for rule in rules(by_minor[minor]):
            minors[rule].append(minor)
    subjects, operators = defaultdict(list), defaultdict(list)
    for (kind, text, operator, subject), held in sorted(minors.items()):
        first = 0 if held[0] == min(by_minor) else held[0]
        last = 99 if held[-1] == max(by_minor) else held[-1]
        subjects[kind, text, first, last, operator].append(subject)
    for (*row, operator), names in subjects.items():
        operators[(*row, " ".join(names))].append(operator)
    versions = " and ".join(by_minor[minor]["version"] for minor in sorted(by_minor))
    rows = (_row(*row, " ".join(names)) for row, names in sorted(operators.items()))
    return HEADER.format(versions=versions) + "".join(rows)


def _row(kind, text, first, last, subjects, operators):
    lines = textwrap.wrap(operators, 100, drop_whitespace=False)
    names = "\n ".join(f'"{line}"' for line in lines)
    minors = "" if (first, last) == (0, 99) else f", {first}, {last}"
    rest = f'"{subjects}", {json.dumps(text)}{minors}}},'
    gap = " " if len(f"{kind}{names}{rest}") < 115 else "\n "
    return f"{{{kind}, {names},{gap}{rest}\n"
