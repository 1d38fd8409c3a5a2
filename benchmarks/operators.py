"""Compares torch's OpInfo operators on a simulated GPU with what OpInfo says, and with the CPU.

fastci sim --gpus 1 -- python benchmarks/operators.py [types] [errors] [values]

It needs expecttest and hypothesis. No real GPU is involved.

types   Each pair of operator and type, forward and backward, against OpInfo's types for CUDA. As in
        torch's `test_dtypes`, a listed type must run on some sample, and another must fail on some.
errors  Each of OpInfo's error inputs for CUDA must raise its error.
values  In float32, and in each type that CUDA has and the CPU lacks: on each sample that the CPU
        accepts, in a wider type if need be, results are on the GPU and have the CPU's values and
        gradients. Where values are random or unset, shapes and types are compared.
"""

import argparse
import itertools
import re
import warnings
from collections import Counter

import torch
from torch.testing import assert_close
from torch.testing._internal.common_dtype import all_types_and_complex_and
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

TYPES = all_types_and_complex_and(torch.bool, torch.half, torch.bfloat16, torch.chalf)
MOST_SAMPLES = 40  # to find one that runs, or one that fails


def moved(value, device):
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:  # keeps the strides, and what lies around a view
            storage = value.untyped_storage().to(device=torch.device(device)).clone()
            copy = torch.empty(0, dtype=value.dtype, device=device)
            copy.set_(storage, value.storage_offset(), value.shape, value.stride())
        else:
            copy = value.detach().to(device)
        return copy.requires_grad_(value.requires_grad)
    return value


def outcome(op, given):
    """The results, and the gradients of their sum."""
    torch.manual_seed(0)
    states = torch.cuda.get_rng_state()
    first, arguments, options = given
    results = tree_leaves(op(first, *arguments, **options))
    is_random = not torch.equal(states, torch.cuda.get_rng_state())
    tensors = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    inputs = [each for each in tree_leaves(given) if getattr(each, "requires_grad", False)]
    total = sum(each.to_dense().abs().sum() for each in tensors)
    gradients = torch.autograd.grad(total, inputs, allow_unused=True) if tensors else ()
    return [*results, *gradients], is_random


def widened(value):
    if not torch.is_tensor(value) or value.dtype not in (torch.half, torch.bfloat16, torch.chalf):
        return value
    wide = value.detach().to(torch.promote_types(value.dtype, torch.float32))
    return wide.requires_grad_(value.requires_grad)


def rounded(value, model):
    return widened(value.to(model.dtype)) if torch.is_tensor(value) else value


def compare_values(op, dtype, samples):
    """Raises at a difference. Returns how many samples were compared."""
    compared = 0
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    made = op.sample_inputs("cuda", dtype, requires_grad=has_gradient)
    for sample in itertools.islice(made, samples):
        given = sample.input, sample.args, sample.kwargs
        on_host = tree_map(lambda v: "cpu" if str(v) == "cuda" else moved(v, "cpu"), given)
        if dtype != torch.float32:
            first = on_host[0].double() if is_integral(dtype) else on_host[0]
            on_host = tree_map(widened, (first, *on_host[1:]))
        try:
            before = torch.default_generator.manual_seed(0).get_state()
            expected, _ = outcome(op, on_host)
        except Exception:
            continue
        is_unset = "empty" in op.name or not torch.equal(before, torch.get_rng_state())
        found, is_random = outcome(op, given)
        # Its wrapper restores the generator, so such an operator is not seen to draw.
        is_random |= "wrapper_set_seed" in getattr(op.op, "__code__", moved.__code__).co_names
        if is_unset or is_random:
            found, expected = (tree_map(kind, tree_map(widened, e)) for e in (found, expected))
            assert found == expected, f"{found} != {expected}"
        else:
            if torch.is_tensor(sample.input) and found and torch.is_tensor(found[0]):
                assert found[0].device == sample.input.device or op.name == "to", (
                    "on the wrong device"
                )
            options = {}
            if dtype != torch.float32:
                expected = [rounded(*pair) for pair in zip(expected, found, strict=True)]
                found, options = tree_map(widened, found), {"rtol": 0.03, "atol": 0.03}
            assert_close(found, expected, check_device=False, equal_nan=True, **options)
        compared += 1
    return compared


def is_integral(dtype):
    return not (dtype.is_floating_point or dtype.is_complex)


def kind(value):
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def values(op, samples):
    """Like `types` and `errors`, it yields (heading, case, what is wrong or None)."""
    on_cpu = op.supported_dtypes("cpu")
    if torch.float32 not in on_cpu & op.supported_dtypes("cuda"):
        return
    only_on_gpu = op.supported_dtypes("cuda") - on_cpu
    for dtype in torch.float32, *(each for each in TYPES if each in only_on_gpu):
        heading = "values in float32" if dtype == torch.float32 else "values in CUDA's own types"
        try:
            if compare_values(op, dtype, samples):
                yield heading, dtype, None
        except Exception as error:
            yield heading, dtype, described(error)


def attempts(op, dtype, backward):
    """For each sample, the error or None."""
    try:
        made = op.sample_inputs("cuda", dtype, requires_grad=backward)
        for sample in itertools.islice(made, MOST_SAMPLES):
            try:
                results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
                if backward:
                    tracked = [each for each in results if getattr(each, "requires_grad", False)]
                    tracked[0].backward(tracked[0].detach().clone())
                yield None
            except Exception as error:
                yield described(error)
    except Exception as error:
        yield described(error)


def disagreement(op, dtype, is_listed, backward):
    """Yields nothing if there is no sample, and None if all is well."""
    wrong = []
    for error in attempts(op, dtype, backward):
        if (error is None) == is_listed:
            yield None
            return
        wrong = [f"refused: {error}" if is_listed else "accepted"]
    yield from wrong


def types(op, _samples):
    for dtype in TYPES:
        is_listed = dtype in op.supported_dtypes("cuda")
        if dtype == torch.chalf and not is_listed:
            continue  # as `test_dtypes` does, so OpInfo leaves it out of many that take it
        for wrong in disagreement(op, dtype, is_listed, backward=False):
            yield f"types that CUDA {'has' if is_listed else 'lacks'}", dtype, wrong
        if is_listed and op.supports_autograd and not is_integral(dtype):
            is_listed = dtype in op.supported_backward_dtypes("cuda")
            for wrong in disagreement(op, dtype, is_listed, backward=True):
                yield "types, backward", dtype, wrong


def errors(op, _samples):
    for case in op.error_inputs("cuda") if op.error_inputs_func else ():
        sample, wrong = case.sample_input, "accepted"
        try:
            op(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            fits = isinstance(error, case.error_type) and re.search(case.error_regex, str(error))
            wrong = None if fits else described(error)
        yield "error inputs", f"{case.error_regex:.60}", wrong


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split()):.150}"


def main():
    checks = {"types": types, "errors": errors, "values": values}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--samples", type=int, default=5, help="the most to compare values on")
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    options = parser.parse_args()
    if unknown := set(options.checks) - checks.keys():
        parser.error(f"no such check: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    cases, agreeing = Counter(), Counter()
    for name, op in itertools.product(options.checks, op_db):
        if re.search(options.only, op.full_name):
            for heading, case, wrong in checks[name](op, options.samples):
                cases[heading] += 1
                agreeing[heading] += not wrong
                if wrong:
                    print(f"{heading}: {op.full_name}, {case}: {wrong}")
    print(f"torch {torch.__version__}")
    for heading, count in cases.items():
        print(f"{heading}: {agreeing[heading]} of {count} agree")
    return int(agreeing.total() < 0.99 * cases.total())


if __name__ == "__main__":
    raise SystemExit(main())
