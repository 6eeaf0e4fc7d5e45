"""`convert`: finds a model's Mamba mixers, checks them and changes their classes."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from ...backends import checked_name
from ...families import BY_MIXER, MAMBA1_MIXERS
from ...nn.layers import set_backend
from ...nn.mixer import RECURRENCE_PARAMETERS
from ...ops.checks import step_size_range
from ...quantization.bitsandbytes import prevent_repacking
from ...upstream import instance_forward, rebind_forward
from ..checkpoints.published import recover_published
from ..checkpoints.saving import save_pretrained
from ..model.layer import Mamba2Mixer
from .all_linear import watch_tuners
from .blocks import BLOCKS
from .documents import add_layout, add_layout_as_mask
from .language_model import ConvertedLanguageModel
from .modules import Converted, ConvertedMamba1Mixer, ConvertedMixer, ConvertedNorm, converted_class
from .scales import refuse_lost_scales
from .split import mark_splittable

Model = TypeVar("Model", bound=nn.Module)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.") and not isinstance(module, Converted)


def _has_patched_forward(module: nn.Module) -> bool:
    """Such a module is left to whoever patched it. accelerate's hooks only leave the class's own on the instance."""
    forward = instance_forward(module)
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _is_known(module: nn.Module) -> bool:
    return type(module).__name__ in BY_MIXER and _is_stock(module)


def _is_mamba1(module: nn.Module) -> bool:
    return isinstance(module, ConvertedMamba1Mixer) or (type(module).__name__ in MAMBA1_MIXERS and _is_stock(module))


def mamba2_mixers(model: nn.Module) -> dict[str, nn.Module]:
    """The model's Mamba2 mixers by name: ours, converted ones, and those that `convert` knows."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, (Mamba2Mixer, ConvertedMixer)) or _is_known(module)
    }


def _check_supported(name: str, mixer: Any) -> None:
    if mixer.activation not in ("silu", "swish"):
        raise ValueError(f"{name} has the activation {mixer.activation!r}; expected 'silu'")
    if _is_mamba1(mixer):
        return
    family = BY_MIXER[type(mixer).__name__]
    if type(mixer.norm).__name__ not in (family.norm_class, "Identity"):
        raise ValueError(f"{name}.norm is a {type(mixer.norm).__name__}; expected {family.norm_class}")
    step_size_range(mixer.time_step_limit)


def _change_class(module: Any, kind: type) -> None:
    module.__class__ = kind
    rebind_forward(module)


def _convert_mamba2_mixer(mixer: Any) -> None:
    mixer.family = BY_MIXER[type(mixer).__name__]
    _change_class(mixer, converted_class(ConvertedMixer, mixer.__class__))
    if not isinstance(mixer.norm, nn.Identity):
        mixer.norm.group_size = mixer.intermediate_size // mixer.n_groups
        _change_class(mixer.norm, converted_class(ConvertedNorm, mixer.norm.__class__))


def _add_hooks(model: nn.Module, names: Iterable[str]) -> None:
    """Have the models above these mixers describe each batch for them."""
    hooks: dict[nn.Module, Callable[..., object]] = {}
    for name in names:
        path = name.split(".")
        ancestors = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
        above = [module for module in ancestors if isinstance(module, PreTrainedModel)]
        hook = add_layout_as_mask if _is_mamba1(model.get_submodule(name)) else add_layout
        # These two language models pass no description of documents on to their backbones.
        heads = [each for each in above if type(each).__name__ in ("MambaForCausalLM", "FalconMambaForCausalLM")]
        hooks |= dict.fromkeys([*above[:1], *filter(_is_stock, heads)], hook)
    for module, describe in hooks.items():
        module.register_forward_pre_hook(describe, with_kwargs=True)
        vars(module)["context_group"] = None  # set by `context_parallel`
        for each in module.modules():
            if _is_stock(each) and not _has_patched_forward(each):
                mark_splittable(each)


def _convert_surroundings(model: nn.Module, mixers: Collection[nn.Module], backend: str) -> None:
    """The other modules of the models that hold these mixers."""
    owners = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    for owner in [each for each in owners if any(module in mixers for module in each.modules())]:
        # transformers' own method leaves a half-written checkpoint when it fails.
        vars(owner)["save_pretrained"] = partial(save_pretrained, type(owner).save_pretrained, owner)
        for module in owner.modules():
            name = type(module).__name__
            mixin = ConvertedLanguageModel if module is owner and name.endswith("ForCausalLM") else BLOCKS.get(name)
            if mixin and _is_stock(module) and not _has_patched_forward(module):
                _change_class(module, converted_class(mixin, type(module)))  # type: ignore[arg-type]
                vars(module)["backend"] = backend
        # Any other head would take its loss, or its last token, from one rank's slice.
        vars(owner)["sees_whole_rows"] = not isinstance(owner, ConvertedLanguageModel) and owner.base_model is not owner


def convert(model: Model, *, backend: str | None = None) -> Model:
    """Make the model's mixers, norms, MLPs, experts and loss run on our ops, in place, and return it.

    Knows transformers' Mamba2, Nemotron-H, Granite 4.0-H, Bamba, Falcon-H1 and Zamba2, and with Mamba-1 layers its
    Mamba, FalconMamba and Jamba. The parameters, `state_dict` and cache stay as they are.
    A model that cannot be converted as a whole is refused, and left unchanged.
    Calling it again with `backend` switches the whole model to that back end.
    """
    name_of_backend = checked_name(backend)
    mixers = mamba2_mixers(model) | {name: module for name, module in model.named_modules() if _is_mamba1(module)}
    unknown = [
        f"{name} ({type(module).__module__}.{type(module).__name__})"
        for name, module in model.named_modules()
        if name not in mixers and all(hasattr(module, key) for key in (*RECURRENCE_PARAMETERS, "n_groups"))
    ]
    if unknown or not mixers:
        found = f"the unknown mixer {unknown[0]}" if unknown else "no Mamba mixer to convert"
        known = ", ".join([*BY_MIXER, *MAMBA1_MIXERS])
        raise ValueError(f"{type(model).__name__} has {found}; expected transformers' own {known}")
    stock: dict[str, Any] = {name: mixer for name, mixer in mixers.items() if _is_stock(mixer)}
    for name, mixer in stock.items():
        _check_supported(name or type(mixer).__name__, mixer)
    if stock:
        refuse_lost_scales(model)

    for mixer in stock.values():
        if _is_mamba1(mixer):
            _change_class(mixer, converted_class(ConvertedMamba1Mixer, mixer.__class__))
        else:
            _convert_mamba2_mixer(mixer)
        set_backend(mixer, name_of_backend)
    _add_hooks(model, stock)
    _convert_surroundings(model, set(stock.values()), name_of_backend)
    prevent_repacking(model)
    recover_published(model)
    watch_tuners()
    if backend is not None:
        set_backend(model, backend)
    return model
