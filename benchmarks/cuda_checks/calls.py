"""Calls of single ATen operators, as OpInfo's samples make them, and variants of each."""

import contextlib
import itertools
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from table import NAMES
from torch._C import DispatchKey as Key
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SAMPLES, CALLS = 24, 8  # the most for an OpInfo, and for an operator
COMPLEX = {torch.half: torch.chalf, torch.float: torch.cfloat, torch.double: torch.cdouble}


class Call(NamedTuple):
    operator: str
    arguments: dict  # by the names in its schema

    def run(self):
        packet, _, overload = self.operator.partition(".")
        return getattr(getattr(torch.ops.aten, packet), overload or "default")(**self.arguments)

    def with_tensors(self, change, names=None):
        changed = {name: _mapped(change, self.arguments[name]) for name in names or self.tensors()}
        return self._replace(arguments=self.arguments | changed)

    def tensors(self):
        """The first of each argument that has any."""
        found = ((n, v if isinstance(v, list | tuple) else [v]) for n, v in self.arguments.items())
        return {n: t for n, values in found for t in values[::-1] if torch.is_tensor(t)}

    def on(self, device, names=None):
        call = self.with_tensors(lambda tensor: tensor.to(device, copy=True), names)
        if "device" in self.arguments and names is None:
            call.arguments["device"] = torch.device(device)
        return call

    def type(self):
        """The one that its kernel is chosen by."""
        types = (tensor.dtype for name, tensor in self.tensors().items() if name != "condition")
        return self.arguments.get("dtype") or next(types, torch.float32)

    def of_type(self, dtype):
        """Indices and masks stay as they are."""
        present = {self.type(), *(tensor.dtype for tensor in self.tensors().values())}
        new = {torch.float32: dtype, torch.complex64: COMPLEX.get(dtype, dtype)}
        new = new if present & new.keys() else {self.type(): dtype}
        call = self.with_tensors(lambda tensor: tensor.to(new.get(tensor.dtype, tensor.dtype)))
        types = {n: new.get(v, v) for n, v in call.arguments.items() if isinstance(v, torch.dtype)}
        return call._replace(arguments=call.arguments | types)


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return [_mapped(change, each) for each in value]
    return change(value) if torch.is_tensor(value) else value


def variants(call, device):
    """Pairs of a label and a function that makes the call. The first is the call as it is."""
    yield "plain", lambda: call.on(device)
    yield "deterministic", lambda: call.on(device)
    for name in NAMES:
        typed = call.of_type(getattr(torch, name))
        yield f"type {_name(typed.type())}", lambda typed=typed: typed.on(device)
    tensors = call.tensors()
    if len(tensors) < 2:
        return
    floats = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
    for name, tensor in tensors.items():
        pairs = []
        if name in floats and len(floats) > 1:
            pairs = [("bfloat16", "float32"), ("float32", "bfloat16"), ("float64", "float32")]
        elif tensor.dtype == torch.int64 and floats:
            pairs = [("int32", "float32")]
        for own, rest in pairs:
            mixed = call.of_type(getattr(torch, rest))
            mixed = mixed.with_tensors(lambda t, own=own: t.to(getattr(torch, own)), [name])
            yield f"mixed {name} {own} among {rest}", lambda mixed=mixed: mixed.on(device)
        if device != "cpu":
            shape = "tensor" if tensor.dim() else "scalar"
            second = [("cuda:1", device)] if torch.cuda.device_count() > 1 else []
            for own, rest in ("cpu", device), (device, "cpu"), *second:
                label = f"device {name} {shape} {own} among {rest}"
                yield label, lambda n=name, own=own, rest=rest: call.on(rest).on(own, [n])


def _name(dtype):
    return str(dtype).removeprefix("torch.")


class _Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.heard = defaultdict(dict)

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        options = options or {}
        names = (argument.name for argument in operator._schema.arguments)
        given = dict(zip(names, arguments, strict=False)) | options
        call = Call(operator.name().removeprefix("aten::"), given)
        kind = repr([value if n == "reduction" else _kind(value) for n, value in given.items()])
        is_wanted = operator.namespace == "aten" and kind not in self.heard[call.operator]
        kept = is_wanted and _is_usual(given) and call.with_tensors(lambda t: t.detach().clone())
        results = self._run(operator, arguments, options)
        if kept:
            self.heard[call.operator][kind] = kept
        return results

    def _run(self, operator, arguments, options):
        """Also listens to what a convolution is made of, since that is where its kernels are."""
        if "conv" in operator.name() and not operator.has_kernel_for_dispatch_key(Key.CPU):
            for key in Key.CompositeExplicitAutograd, Key.CompositeImplicitAutograd:
                if operator.has_kernel_for_dispatch_key(key):
                    with self:
                        return operator._op_dk(key, *arguments, **options)
        return operator(*arguments, **options)


def _is_usual(arguments):
    return all(
        each.layout == torch.strided and 0 < each.numel() < 5000
        if torch.is_tensor(each)
        else not isinstance(each, torch.UntypedStorage)
        for each in tree_leaves(arguments)
    )


def _kind(value):
    if torch.is_tensor(value):
        return value.dtype, min(value.dim(), 1)
    if isinstance(value, list | tuple):
        return [_kind(each) for each in value]
    return type(value) if type(value) in (int, float) else value


def gather():
    from torch.testing._internal.common_methods_invocations import op_db

    torch._C._set_mkldnn_enabled(False)
    listener = _Listener()
    with listener:  # first, since only one call of a kind is kept
        _transform()
        _train()
    for op in op_db:
        wanted = torch.float32, torch.int64, torch.complex64
        for dtype in [each for each in wanted if each in op.supported_dtypes("cpu")][:1]:
            has_gradient = op.supports_autograd and dtype != torch.int64
            samples = op.sample_inputs("cpu", dtype, requires_grad=has_gradient)
            for sample in itertools.islice(samples, SAMPLES):
                with contextlib.suppress(Exception), listener:
                    _run_sample(op, sample)
    chosen = [_chosen(heard.values()) for heard in listener.heard.values()]
    return [call for calls in chosen for call in (*calls, *_with_scalars(calls))]


def _with_scalars(calls):
    """A call for each argument that takes a scalar, though no sample gave it one."""
    had = {name for call in calls for name, tensor in call.tensors().items() if not tensor.dim()}
    for call in calls:
        is_public = not (call.operator.startswith("_") or "backward" in call.operator)
        if is_public and len(call.tensors()) > 1:
            for name in sorted(call.tensors().keys() - had - {"out"}):
                changed = call.with_tensors(lambda tensor: tensor.flatten()[0].clone(), [name])
                with contextlib.suppress(Exception):
                    changed.on("cpu").run()
                    had.add(name)
                    yield changed


def _run_sample(op, sample):
    results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    for result in results:
        if getattr(result, "requires_grad", False):
            result.backward(torch.ones_like(result), retain_graph=True)
    with torch.no_grad():
        if op.inplace_variant:
            with contextlib.suppress(Exception):
                op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
        if op.supports_out:
            out = tuple(torch.empty_like(result) for result in results)
            op(sample.input, *sample.args, **sample.kwargs, out=out if out[1:] else out[0])


def _transform():
    """Sizes that half-precision FFTs take, and what lies beyond OpInfo's first samples."""
    image = torch.ones(1, 1, 4, 4, requires_grad=True)
    spectrum = torch.fft.rfft(image)
    results = [torch.fft.irfft(spectrum), torch.fft.fft(image + 0j).abs()]
    for mode, is_smooth in itertools.product(["bilinear", "bicubic"], [False, True]):
        results.append(F.interpolate(image, (2, 2), mode=mode, antialias=is_smooth))
    for shape in (1, 1, 4, 4), (1, 1, 4, 4, 4):
        convolve = F.conv2d if len(shape) == 4 else F.conv3d
        convolve(torch.ones(shape), torch.ones(1, 1, *[2] * len(shape[2:])), dilation=2)
    sum(result.sum() for result in results).backward()


def _train():
    """OpInfo has no optimisers, and no scaling of gradients."""
    for optimizer, options in [
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.AdamW, {}),
        (torch.optim.Adagrad, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ]:
        for rate, way in (0.1, "fused"), (torch.tensor(0.1), "fused"), (0.1, "foreach"):
            weight, scaler = torch.ones(2, 3, requires_grad=True), torch.GradScaler("cpu")
            stepper = optimizer([weight], lr=rate, **options, **{way: True})
            scaler.scale(weight.sum()).backward()
            torch.nn.utils.clip_grad_norm_(weight, 1, foreach=True)
            scaler.step(stepper)
            scaler.update()


def _chosen(calls):
    """Those of the usual types, and first those that have the most tensors with dimensions."""
    usual = {torch.float32, torch.complex64, torch.int64, torch.bool}

    def rank(call):
        tensors = call.tensors().values()
        return call.type() != torch.float32, -sum(tensor.dim() > 0 for tensor in tensors)

    fit = (c for c in calls if {c.type(), *(t.dtype for t in c.tensors().values())} <= usual)
    ranked = sorted(fit, key=rank)
    ranked = [call for call in ranked if call.type() == ranked[0].type()]
    return ranked if len(ranked) <= CALLS else ranked[: CALLS - 3] + ranked[-3:]
