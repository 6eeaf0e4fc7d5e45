"""Every use of a private name of another library. Each has a test that fails if it stops working.

Every layer may import this module, so it imports only torch before a function is called.
"""

import inspect
import threading
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as Op  # noqa: F401
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.utils._device import DeviceContext as DeviceContext  # what `with torch.device(...)` enters
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import GetAttrKey as GetAttrKey
from torch.utils._pytree import register_pytree_node as register_pytree_node
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

if TYPE_CHECKING:
    import asyncio

# torch: what is watching the ops


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    if torch.compiler.is_compiling():
        return torch._C._are_functorch_transforms_active()
    return torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def is_functionalized() -> bool:
    """Whether `torch.func.functionalize` is among the transforms under way."""
    layers = torch._C._functorch.get_interpreter_stack() or ()
    return any(layer.key() == torch._C._functorch.TransformType.Functionalize for layer in layers)


def keeps_op_results() -> bool:
    """Whether selective checkpointing is at work. It may keep any op's result, which must then not be overwritten."""
    modes = [] if torch.compiler.is_compiling() else torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def is_observed() -> bool:
    """Whether the profiler or a dispatch mode, such as `FlopCounterMode`, expects to see each op."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0


def assert_async(condition: Tensor, message: str) -> None:
    """A check that stays in a compiled or captured graph, since the host does not read the condition."""
    torch._assert_async(condition, message)


# torch: tensor subclasses

TO_COPY = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default  # a view, though its schema does not say so
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def wrapper_tensor(kind: type, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An instance of a subclass of Tensor that has no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def aliased_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of this call that the op writes to, or returns a view of."""
    declared = op._schema.arguments
    values = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return [values.get(argument.name) for argument in declared if argument.alias_info is not None]


# torch: modules


def has_hooks(module: object) -> bool:
    """Whether any hook, its own or a global one, runs in the module's forward or backward."""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    return bool(
        _global_forward_hooks or _global_forward_pre_hooks or _global_backward_hooks or _global_backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Callable]:
    """All that run around its forward, the global ones included."""
    kinds = module._forward_hooks, module._forward_pre_hooks, _global_forward_hooks, _global_forward_pre_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def backward_hooks(module: nn.Module) -> list[Callable]:
    kinds = module._backward_hooks, module._backward_pre_hooks, _global_backward_hooks, _global_backward_pre_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


class WrapsConversions(nn.Module):
    """A module that has a say in what `to`, `half` and their like do to its tensors."""

    def wrap_conversion(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The function to apply to each tensor in place of `convert`."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(self.wrap_conversion(fn), recurse)


# torch: replacing its functions


def script_like(wrapper: Callable, function: Callable) -> None:
    """Have TorchScript, which knows torch's functions by their identity, take `wrapper` for `function`."""
    if builtin := _find_builtin(function):
        _register_builtin(wrapper, builtin)


def allow_on_lazy_parameters(method: Callable) -> None:
    """A lazy module's parameters allow only the methods that they know."""
    nn.parameter.UninitializedTensorMixin._allowed_methods.append(method)  # type: ignore[attr-defined]


# torch: the processor


def torch_library() -> str:
    """The path of torch's compiled module, which links to all of its libraries."""
    return torch._C.__file__


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_has_bf16() -> bool:
    """On x86 this also holds where oneDNN only emulates the instructions."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


# torch_npu


def npu_kernel_details(profiler: ModuleType) -> Any:
    """The `experimental_config` with which `torch_npu.profiler` also records each kernel's details."""
    return profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1)


# mamba_ssm: marks on parameters, which the code that is written for it sets and reads


class KeepsInFp32(nn.Module):
    """A cast of the module to 16 bits only moves these parameters. torch has no public hook for casts."""

    kept_in_fp32: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeepsInFp32":
        kept: list[Tensor] = [
            value for name, value in self.named_parameters(recurse=False) if name in self.kept_in_fp32
        ]
        kept += [value.grad for value in kept if value.grad is not None]

        def convert(value: Tensor) -> Tensor:
            result = fn(value)
            is_narrowed = result.dtype.itemsize < 4 <= value.dtype.itemsize and any(value is each for each in kept)
            return value.to(result.device, torch.float32) if is_narrowed else result

        return super()._apply(convert, recurse)


def exempt_from_weight_decay(*parameters: Tensor) -> None:
    for parameter in parameters:
        vars(parameter)["_no_weight_decay"] = True


def keep_initial_values(parameter: Tensor) -> None:
    vars(parameter)["_no_reinit"] = True


def keeps_initial_values(parameter: Tensor) -> bool:
    return getattr(parameter, "_no_reinit", False)


# Python and uvicorn


def before_threads_are_joined(callback: Callable[[], None]) -> None:
    """Call it at exit. This is the hook that concurrent.futures uses; `atexit` comes only after the join."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def h11_protocol(**options: Any) -> "asyncio.Protocol":
    """uvicorn's protocol for one HTTP/1.1 connection."""
    return import_module("uvicorn.protocols.http.h11_impl").H11Protocol(**options)


# transformers, accelerate and TRL


class LoadsItsOwnWeights:
    """Routes `from_pretrained`'s reading of the weight files through `load_weights`.

    transformers has no public way to rename and cast tensors as they are read, or to refuse a checkpoint before it
    fills the gaps with random values.
    """

    def load_weights(self, load: Callable[..., Any], state_dict: Any, files: Any, load_config: Any) -> Any:
        """Call `load(state_dict, files)` and return its result."""
        raise NotImplementedError

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        def load(state_dict: Any, files: Any) -> Any:
            stock = import_module("transformers").PreTrainedModel._load_pretrained_model
            return stock(model, state_dict, files, load_config, expected_keys)

        if expected_keys is not None:  # an adapter, on top of a model that is already whole
            return load(state_dict, checkpoint_files)
        return model.load_weights(load, state_dict, checkpoint_files, load_config)


class ReplacesLogitsProcessors:
    """Passes each logits processor of a `generate` through `replace_logits_processor`.

    transformers has no public way to change those that it makes from the generation config.
    """

    def replace_logits_processor(self, processor: Any) -> Any:
        raise NotImplementedError

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        return type(processors)(map(self.replace_logits_processor, processors))


def has_added_adapter(model: nn.Module) -> bool:
    """Whether transformers' `add_adapter` gave it one, so that `save_pretrained` writes only that."""
    return getattr(model, "_hf_peft_config_loaded", False)


def peft_refuses(config: object, model: nn.Module, name: str) -> bool:
    """Whether PEFT refuses this kind of adapter on the modules of this name, for the model's type."""
    try:
        import_module("peft.tuners.tuners_utils")._check_lora_target_modules_mamba(config, model, name)
    except ValueError:
        return True
    return False


def save_under_original_names(model: nn.Module) -> None:
    """transformers undoes only the renamings that its loading used. Have it undo all that the family has."""
    vars(model).pop("_weight_conversions", None)


def attention_implementation(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def has_own_experts_function(experts: nn.Module) -> bool:
    """Whether the user has chosen one other than transformers' plain ones, which all compute the same."""
    chosen = getattr(experts.config, "_experts_implementation", None)
    return chosen not in (None, "auto", "eager", "grouped_mm", "batched_mm") or getattr(
        experts, "_is_expert_parallel", False
    )


def accelerate_hook(module: nn.Module) -> object | None:
    """The hook that accelerate has wrapped around the module's `forward`, if any."""
    return vars(module).get("_hf_hook")


def instance_forward(module: nn.Module) -> Callable | None:
    """The `forward` that the instance holds in place of its class's, under any accelerate hook."""
    return vars(module).get("forward" if accelerate_hook(module) is None else "_old_forward")


def without_trainer_wrappers(forward: object) -> object:
    """The function under what trainers leave on a model: accelerate's autocast, and TRL's optional fused loss."""
    function: Any = getattr(forward, "__func__", forward)
    inner: Any = getattr(function, "__wrapped__", None)
    if type(inner).__name__ == "ConvertOutputsToFp32":
        return without_trainer_wrappers(getattr(inner.__wrapped__, "__wrapped__", inner.__wrapped__))
    if inspect.isfunction(function) and function.__code__.co_qualname.startswith("add_fused_lm_head."):
        original = inspect.getclosurevars(function).nonlocals.get("original_forward")
        return function if original is None else without_trainer_wrappers(original)
    return function


def rebind_forward(module: nn.Module) -> None:
    """After a module's class has changed, make calls reach the new class's `forward`, under any accelerate hook."""
    if accelerate_hook(module) is not None:  # its wrapper calls the method that it found when it was attached
        module._old_forward = type(module).forward.__get__(module)
    else:  # a removed hook, or a Hub kernel, leaves the old method on the instance
        vars(module).pop("forward", None)
        vars(module).pop("_old_forward", None)


class ResumesLoadedModel:
    """A mixin for a Trainer whose model already holds the weights of the checkpoint that it resumes.

    Trainer would load them again with `load_state_dict`. That fails on a sharded model, and misses the weights that
    `save_pretrained` renames in some hybrids.
    """

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Leave the weights as they are."""
