"""How submodules reach our ops while hooks, LoRA, quantisation and sharding still see them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

from .. import ops
from ..backends import checked_name
from ..ops.causal_attention import attention
from ..ops.checks import FLOATS
from ..ops.library import runs_eagerly
from ..ops.linear import is_eager_inference, leaves_to_torch
from ..ops.low_rank import Origin, with_low_rank
from ..quantization.bitsandbytes import prevent_repacking
from ..quantization.weight import QuantizedWeight
from ..upstream import backward_hooks, forward_hooks, has_hooks


def is_plain(module: object, *classes: type, tracked: bool = True) -> bool:
    """Whether `module` is exactly of one of these classes, and no hook or wrapper would notice if it were bypassed.

    tracked: whether the hooks with which torch's `FlopCounterMode` follows the modules count.
    """
    if type(module) not in classes or "forward" in module.__dict__:
        return False
    if not has_hooks(module):
        return True
    return not tracked and isinstance(module, nn.Module) and _has_only_trackers(module)


def _has_only_trackers(module: nn.Module) -> bool:
    hooks = (*forward_hooks(module), *backward_hooks(module))
    return all(isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in hooks)


def is_causal_conv(conv1d: nn.Conv1d) -> bool:
    is_dense = conv1d.dilation == conv1d.stride == (1,)
    return is_dense and conv1d.padding_mode == "zeros" and conv1d.padding == (conv1d.kernel_size[0] - 1,)


def is_plain_conv(conv1d: Any) -> bool:
    """Whether `ops.causal_conv` may stand in for it. torch would miscount a depthwise convolution's backward."""
    return is_plain(conv1d, nn.Conv1d, tracked=False) and is_causal_conv(conv1d)


class HasBackend(nn.Module):
    """A module that calls our ops. Assigning to its `backend` also switches every such module inside it."""

    backend: str

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "backend":
            set_backend(self, value)
        else:
            super().__setattr__(name, value)


def set_backend(root: nn.Module, backend: str | None) -> None:
    """Switch every module under `root` to this back end; None means the default one."""
    name = checked_name(backend)
    for module in root.modules():
        if isinstance(module, HasBackend):
            object.__setattr__(module, "backend", name)
    for parameter in root.parameters():
        if type(parameter) is QuantizedWeight:  # a hybrid's own layers reach our ops through their weights
            parameter.backend = name


def linear(backend: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the back end's GEMM where that applies."""
    x = input
    if type(weight) is QuantizedWeight:
        return weight.linear(x, bias, backend)
    # Another library's tensor subclass, such as a quantised or sharded weight, knows only torch's own ops.
    if type(weight) not in (nn.Parameter, Tensor) or weight.layout != torch.strided:
        return F.linear(x, weight, bias)
    if leaves_to_torch(x, weight, bias, backend):
        return F.linear(x, weight, bias)
    # A decoded token that needs no cast and no gradient skips the op's checks, which cost as much as a small GEMM.
    is_decode = type(x) is Tensor and x.dim() == 2 and x.is_cpu and weight.is_cpu and is_eager_inference()
    if is_decode and bias is None and x.dtype == weight.dtype and x.shape[1:] == weight.shape[1:]:
        return torch.ops.mamba2_npu.linear_fwd.default(x, weight, None, backend)
    return ops.linear(x, weight, bias, backend=backend)


def scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier


class OnOurGemm(TorchFunctionMode):
    """Within it, `F.linear` and `F.scaled_dot_product_attention` run on the back end's kernels."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            # A subclass, such as the mask of documents, goes first. The calls that it makes come here again.
            return NotImplemented if types else attention(self.backend, *args, **kwargs or {})
        is_ours = func is F.linear and len(args) > 1 and args[1].dim() == 2 and args[1].dtype in FLOATS
        return (partial(linear, self.backend) if is_ours else func)(*args, **kwargs or {})


@dataclass
class Projection:
    """Calls a projection on the back end's GEMM. It stays a plain `nn.Linear`, which is what other tools look for."""

    module: Any
    backend: str

    def __call__(self, x: Tensor, origin: Origin | None = None) -> Tensor:
        """[..., in_features] -> [..., out_features]. origin: that of x, which spares LoRA keeping it."""
        module = self.module
        if is_plain(module, nn.Linear):
            return linear(self.backend, x, module.weight, module.bias)
        if torch.compiler.is_compiling():
            return module(x)
        prevent_repacking(module)  # a block's projection may be replaced at any time
        if self.backend == "portable":
            return module(x)
        if (y := self._with_lora(x, origin)) is not None:
            return y
        with OnOurGemm(self.backend):  # under hooks or a wrapper such as LoRA, the GEMM is still ours
            return module(x)

    def _with_lora(self, x: Tensor, origin: Origin | None) -> Tensor | None:
        """PEFT's plain LoRA, in place. PEFT's forward makes three more tensors of the output's size."""
        layer = self.module
        if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear") or not runs_eagerly():
            return None
        if layer.disable_adapters or layer.merged or layer.lora_variant or len(layer.active_adapters) != 1:
            return None
        if (name := layer.active_adapters[0]) not in layer.lora_A or not is_plain(layer, type(layer)):
            return None
        base, down, up = parts = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
        if not all(is_plain(part, nn.Linear) for part in parts) or up.bias is not None:
            return None
        if (
            type(x) is not Tensor
            or x.is_meta
            or not all(type(part.weight) in (nn.Parameter, Tensor) for part in (down, up))
        ):
            return None
        project = partial(linear, self.backend, weight=base.weight, bias=base.bias)
        dropped = layer.lora_dropout[name](x)
        factors = down.weight, up.weight, layer.scaling[name]
        return with_low_rank(project, x, *factors, origin, None if dropped is x else dropped)

    def before_bias(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output and the bias that is still to be added, for a caller that can add it with less rounding."""
        if is_plain(self.module, nn.Linear):
            return linear(self.backend, x, self.module.weight), self.module.bias
        return self(x), None


class RMSNorm(HasBackend):
    """`ops.gated_norm` with a learned weight."""

    def __init__(
        self,
        size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        *,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.group_size = group_size
        self.norm_before_gate = norm_before_gate
        self.backend = checked_name(backend)
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    @property
    def eps(self) -> float:
        return self._eps[0]

    @eps.setter
    def eps(self, value: float) -> None:
        self._eps = (value,)  # torch.compile takes a bare float for a variable, and then compiles everything twice

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """x and the gate z: [..., size] -> [..., size]"""
        return ops.gated_norm(
            x,
            z,
            self.weight,
            eps=self.eps,
            group_size=self.group_size,
            norm_before_gate=self.norm_before_gate,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, group_size={self.group_size}"
