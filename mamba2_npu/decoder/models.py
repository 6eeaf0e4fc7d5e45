"""The models that the decoder runs: ours, transformers' Mamba2 and hybrids, and the drop-in's `MambaLMHeadModel`."""

from torch import nn
from transformers import GenerationConfig

from ..families import FAMILIES
from ..upstream import uncompiled
from .bypass import foreign_code, refusal
from .reader import Checked

OURS, DROP_IN = "mamba2_npu", "mamba_ssm"
_CLASSES = [
    ("Mamba2ForCausalLM", "mamba2_npu.hf.", OURS),
    ("MambaLMHeadModel", "mamba2_npu.compat.", DROP_IN),
    *((f"{family.prefix}ForCausalLM", "transformers.models.", name) for name, family in FAMILIES.items()),
]


def known_type(model: object) -> str | None:
    """OURS, DROP_IN, that of one of transformers' families, or None for any other model."""
    for kind in type(model).__mro__:
        for class_name, package, name in _CLASSES:
            if kind.__name__ == class_name and kind.__module__.startswith(package):
                return name
    return None


def model_type(model: object) -> str:
    """Its `known_type`. Any other model is refused."""
    if (name := known_type(model)) is not None:
        return name
    raise TypeError(
        f"the model is a {type(model).__module__}.{type(model).__name__}; expected a mamba2_npu.Mamba2ForCausalLM, a "
        f"causal language model of transformers' {', '.join(FAMILIES)}, the drop-in's MambaLMHeadModel, or a "
        "checkpoint's path"
    )


def language_model(given: nn.Module) -> nn.Module:
    """The model, without the wrappers of torch.compile and PEFT. Adapters stay in its layers."""
    model: Checked = uncompiled(given)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise TypeError("the model has a prompt-learning adapter; Engine runs adapters on weights, such as LoRA")
        if getattr(model.active_peft_config, "alora_invocation_tokens", None):
            raise TypeError("the model has an activated LoRA, which only its own generate can run")
        if problem := foreign_code(model) or foreign_code(model.base_model):
            raise refusal("the PEFT model", f"has {problem}")
        model = model.get_base_model()
    model_type(model)
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(f"the model's weights are on {', '.join(sorted(devices))}; expected them on one real device")
    return model


def vocab_size(model: nn.Module) -> int:
    config: Checked = model.config
    return config.vocab_size + (
        -config.vocab_size % config.pad_vocab_size_multiple if model_type(model) == DROP_IN else 0
    )


def generation_config(model: nn.Module) -> GenerationConfig:
    """The drop-in's model has none of its own."""
    return vars(model).get("generation_config") or GenerationConfig()
