"""Whether the decoder may stand in for a module. It never skips code of the user's in silence."""

from torch import nn

from ..upstream import accelerate_hook, forward_hooks, instance_forward, without_trainer_wrappers

MODEL_CODE = ("kernels.", "mamba2_npu.", "torch.nn.modules.", "transformers.")
PEFT = "peft."
_KNOWN_CODE = (*MODEL_CODE, PEFT)
# Their hooks describe a batch, or collect outputs that only their own forward can be asked for.
_KNOWN_HOOKS = ("mamba2_npu.hf.", "transformers.")


class CannotBypass(ValueError):
    """The model does something that the decoder would leave out."""


def _is_from(code: object, packages: tuple[str, ...]) -> bool:
    """A decorator copies a function's `__module__`, but not its globals."""
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    inner = getattr(code, "__wrapped__", None)
    return str(home).startswith(packages) and (inner is None or _is_from(inner, packages))


def _has_own_forward(module: nn.Module) -> bool:
    """accelerate leaves a `forward` on the instance, which may only call that of the class."""
    if (hook := accelerate_hook(module)) is not None:
        if type(hook).__name__ not in ("ModelHook", "AlignDevicesHook") or getattr(hook, "offload", False):
            return True
        hooked = without_trainer_wrappers(vars(module).get("forward"))
        if getattr(getattr(hooked, "func", None), "__module__", None) != "accelerate.hooks":
            return True
    forward = instance_forward(module)
    return forward is not None and without_trainer_wrappers(forward) is not type(module).forward


def foreign_code(module: nn.Module) -> str | None:
    """What a call of the module would run beyond its library's own forward, if anything."""
    if not all(_is_from(hook, _KNOWN_HOOKS) for hook in forward_hooks(module)):
        return "a forward hook"
    if _has_own_forward(module) or not _is_from(type(module).forward, _KNOWN_CODE):
        return "a forward of its own"
    return None


def is_class(module: object, packages: str | tuple[str, ...], *names: str) -> bool:
    """Whether it is exactly a class of one of these names, from one of these packages."""
    return type(module).__name__ in names and type(module).__module__.startswith(packages)


def refusal(name: str, problem: str) -> CannotBypass:
    return CannotBypass(
        f"{name} {problem}, which Engine would skip: it runs only the projections, the embeddings and the head as "
        "modules. Use the model's generate"
    )
