"""torch's built-in ops on the simulated devices. Their real kernels are part of CANN, so the CPU's take their place.

Each runs on CPU tensors over the same bytes, in its stream's order. As on a device, results are contiguous, a graph
capture records the op instead of running it, and tensors of different devices do not mix.
"""

import json
import math
import os
import traceback
import warnings
from functools import partial

import torch
from torch import Tensor

from . import vendor
from .launches import Recorder
from .ledger import WORK, acl
from .releases import lacking
from .vendor.attention import attention_of_cann_8_3
from .vendor.experts import BUILTINS

CPU = torch.device("cpu")
# These only manage memory, which torch_npu does itself.
KEPT = {
    *("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "set_", "resize_", "resize_as_"),
    *("_unsafe_view", "_reshape_alias", "as_strided_", "squeeze_", "unsqueeze_", "record_stream", "is_set_to"),
    *(
        "is_pinned",
        "_pin_memory",
        "_copy_from",
        "_copy_from_and_resize",
        "_to_copy",
        "_has_compatible_shallow_copy_type",
    ),
}
MIXING_DEVICES = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_", "_foreach_copy_"}
READING_BACK = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_library = torch.library.Library("aten", "IMPL")
_vendor_library = torch.library.Library("npu", "IMPL")
_recorded_work = []  # the stand-in's graphs and late streams point to these callbacks


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    return value


def _tensors(value):
    found = []
    _map(found.append, value)
    return found


def _on_host(tensor):
    """A CPU tensor over the same bytes, which does not keep them allocated."""
    if tensor.is_cpu:
        return tensor
    shape, strides = tensor.shape, tensor.stride()
    if 0 in shape:
        return torch.empty(shape, dtype=tensor.dtype, device=CPU)
    extent = (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * tensor.element_size()
    memory = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), CPU, extent)
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory, 0, shape, strides)


def _on_meta(tensor):
    if tensor.is_cpu and tensor.dim() == 0:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _distinct_bytes(tensor):
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return math.prod(sizes) * tensor.element_size()


def _drained_stream(device):
    """The device's current stream, once torch_npu's queue has launched all that came before."""
    import torch_npu

    if torch_npu._C._npu_getDevice() == device.index:
        return torch_npu._C._npu_getCurrentRawStream(device.index)
    with torch.npu.device(device):
        return torch_npu._C._npu_getCurrentRawStream(device.index)


def _wait_for(streams):
    for stream in streams:
        if status := acl.aclrtSynchronizeStream(stream):
            raise RuntimeError(f"late work on a stream failed with status {status}")


def _host_generator(generator, device):
    """A CPU generator whose numbers follow from the device generator's state, which moves on."""
    generator = generator or torch.npu.default_generators[device.index]
    state = generator.get_state()
    host = torch.Generator().manual_seed(hash(tuple(state.tolist())) % 2**63)
    state[-8:].view(torch.int64).add_(4)
    generator.set_state(state)
    return host


class Builtin:
    def __init__(self, op, compute=None, shapes=None):
        self.compute, self.shapes = compute or op, shapes or op
        schema = op._schema
        self.op, self.name = op, op.overloadpacket.__name__
        self.names = [argument.name for argument in schema.arguments]
        self.written = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
        self.outs = [argument.name for argument in schema.arguments if argument.is_out]
        self.returns_written = bool(self.written) and all(result.alias_info for result in schema.returns)

    def __call__(self, *args, **kwargs):
        if lacking and str(self.op) in lacking:
            raise RuntimeError(f"this release has no {self.op}")
        tensors = _tensors((args, kwargs))
        device = self._device(tensors, kwargs)
        others = [_drained_stream(other) for other in {tensor.device for tensor in tensors} - {device, CPU}]
        stream = _drained_stream(device)
        if "device" in kwargs:
            kwargs["device"] = CPU
        if "generator" in self.names and self.names.index("generator") >= len(args):
            kwargs["generator"] = _host_generator(kwargs.get("generator"), device)
        reads_back = self._reads_back(args, kwargs)

        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            if acl.standin_is_capturing(stream):
                if reads_back or self._waits_for_copy(args):
                    raise RuntimeError(f"{self.op} makes the host wait for a stream that is being captured")
                result = self._uncomputed(args, kwargs, device)
                self._record(stream, args, kwargs, result)
            elif not (Recorder.compute or reads_back or self.name == "copy_") and _all_floating(tensors):
                result = self._uncomputed(args, kwargs, device)
            elif acl.standin_is_late() and not (reads_back or others or self._needs_host_memory(args, tensors)):
                result = self._uncomputed(args, kwargs, device)
                self._record(stream, args, kwargs, result)
            else:
                if acl.standin_is_late():
                    _wait_for([*others, stream])
                result = self._computed(args, kwargs, device)
            if Recorder.active:
                self._log(stream, args, kwargs, result, reads_back)
        return result

    def _device(self, tensors, kwargs):
        devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
        if len(devices) > 1 and self.name not in MIXING_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} got {devices}")
        device = kwargs.get("device") or next(tensor.device for tensor in tensors if not tensor.is_cpu)
        return device if device.index is not None else torch.device("npu", torch.npu.current_device())

    def _reads_back(self, args, kwargs):
        if self.name == "copy_":
            return args[0].is_cpu and not (len(args) > 2 and args[2])
        if self.name in MIXING_DEVICES:  # only a mask's count of true values sets a size
            return any(index.dtype == torch.bool and not index.is_cpu for index in _tensors(args[1]))
        if self.name == "repeat_interleave":
            return kwargs.get("output_size") is None and isinstance(args[min(1, len(args) - 1)], Tensor)
        return not READING_BACK.isdisjoint(self.op.tags)

    def _waits_for_copy(self, args):
        host = [tensor for tensor in args[:2] if self.name == "copy_" and tensor.is_cpu]
        return bool(host) and not (len(args) > 2 and args[2] and host[0].is_pinned())

    def _needs_host_memory(self, args, tensors):
        if self.name == "copy_":
            return self._waits_for_copy(args)
        return any(tensor.is_cpu and tensor.dim() for tensor in tensors)

    def _written(self, args, kwargs):
        return [{**dict(zip(self.names, args, strict=False)), **kwargs}.get(name) for name in self.written]

    def _computed(self, args, kwargs, device):
        originals = {}

        def down(tensor):
            alias = _on_host(tensor)
            originals[id(alias)] = alias, tensor
            return alias

        def up(value):
            alias, original = originals.get(id(value), (None, None))
            if alias is None:
                original = torch.empty(value.shape, dtype=value.dtype, device=device)
            elif original.shape == alias.shape:
                return original
            else:  # an out= argument that the op resized
                original.resize_(alias.shape)
            _on_host(original).copy_(value)
            return original

        return _map(up, self.compute(*_map(down, args), **_map(down, kwargs)))

    def _uncomputed(self, args, kwargs, device):
        """What the op returns, with nothing written yet."""
        written = self._written(args, kwargs)
        if self.returns_written and not self.outs:
            returned = len(self.op._schema.returns)
            return None if returned == 0 else written[0] if returned == 1 else tuple(written)
        kwargs = {name: "meta" if name == "device" else value for name, value in kwargs.items() if name != "generator"}
        shapes = self.shapes(*_map(_on_meta, args), **_map(_on_meta, kwargs))
        if not self.outs:
            return _map(lambda like: torch.empty(like.shape, dtype=like.dtype, device=device), shapes)
        outs = [out.resize_(like.shape) for out, like in zip(written, _tensors(shapes), strict=True)]
        return outs[0] if len(outs) == 1 else tuple(outs)

    def _record(self, stream, args, kwargs, result):
        args, kwargs = _map(_on_host, (args, kwargs))
        targets = [] if self.returns_written else [_on_host(tensor) for tensor in _tensors(result)]

        def replay():
            try:
                with torch.inference_mode(), torch._C._DisableAutocast():
                    values = _tensors(self.compute(*args, **kwargs))
                    for target, value in zip(targets, values, strict=False):
                        target.copy_(value)
            except Exception:
                traceback.print_exc()
                return 507015
            return 0

        _recorded_work.append(WORK(replay))
        acl.standin_submit(stream, _recorded_work[-1])

    def _log(self, stream, args, kwargs, result, reads_back):
        overwritten = args[:1] if self.name in ("copy_", "fill_", "zero_") else [kwargs[name] for name in self.outs]
        inputs = [t for t in _tensors((args, kwargs)) if not any(t is other for other in _tensors(overwritten))]
        outputs = _tensors(self._written(args, kwargs) if self.returns_written else result)
        if outputs and not self.written and all(any(out is t for t in inputs) for out in outputs):
            return  # such as contiguous() of what is contiguous already
        if outputs and not any(tensor.numel() for tensor in outputs):
            return

        def described(tensors):
            return [(t.shape, str(t.dtype).removeprefix("torch.")) for t in tensors if not t.is_cpu]

        record = {
            "bytes": sum(_distinct_bytes(tensor) for tensor in inputs + outputs if not tensor.is_cpu),
            "inputs": described(inputs),
            "outputs": described(outputs),
            "reads_back": reads_back,
            "blocks_host": self._waits_for_copy(args),
        }
        acl.standin_log_builtin(str(self.op).encode(), stream, json.dumps(record)[1:-1].encode())


def _all_floating(tensors):
    return bool(tensors) and all(tensor.is_floating_point() for tensor in tensors)


def _matmul_backward(gradient, a, b, mask):
    """torch_npu differentiates matmul with an op of its own, which the CPU lacks."""
    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    gradient = gradient.unsqueeze(-1) if b.dim() == 1 else gradient
    gradient = gradient.unsqueeze(-2) if a.dim() == 1 else gradient
    return (
        (gradient @ right.mT).sum_to_size(left.shape).reshape(a.shape) if mask[0] else None,
        (left.mT @ gradient).sum_to_size(right.shape).reshape(b.shape) if mask[1] else None,
    )


def _cast(tensor, dtype):
    """Older releases of torch_npu send `to` through an op of their own."""
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)


def _run(builtins, op, *args, **kwargs):
    if op not in builtins:
        builtins[op] = Builtin(op, *BUILTINS.get(str(op), ()))
    return builtins[op](*args, **kwargs)


def _install_vendor_op(spec):
    base, _, overload = spec.name.partition(".")
    op = getattr(getattr(torch.ops.npu, base, None), overload or "default", None)
    if op is not None:  # an older release lacks some
        launch = Builtin(op, spec.compute, spec.shapes)
        _vendor_library.impl(op, lambda *a, **kw: launch(*(spec.admit(*a, **kw) or a), **kw), "PrivateUse1")


def install():
    """Replaces each kernel that torch_npu registered for a built-in op."""
    import torch_npu  # noqa: F401

    builtins = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each replacement warns
        for cast in ("npu_dtype_cast", "_npu_dtype_cast", "npu_dtype_cast_backward"):
            _vendor_library.impl(cast, _cast, "PrivateUse1")
        for spec in vendor.all_ops():
            _install_vendor_op(spec)
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1"):
                base, _, overload = name.removeprefix("aten::").partition(".")
                op = getattr(getattr(torch.ops.aten, base, None), overload or "default", None)
                if op is not None and base not in KEPT and not op.is_view:
                    kernel = _matmul_backward if base == "matmul_backward" else partial(_run, builtins, op)
                    _library.impl(op, kernel, "PrivateUse1")
        if os.environ["STANDIN_CANN"].startswith("8.3"):
            _library.impl("scaled_dot_product_attention", attention_of_cann_8_3, "AutogradPrivateUse1")
        # torch_npu's autograd kernel calls CANN itself.
        _library.impl("one_hot", partial(_run, builtins, torch.ops.aten.one_hot.default), "AutogradPrivateUse1")
