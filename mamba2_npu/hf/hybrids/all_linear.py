"""PEFT's "all-linear" on a converted model, without the modules that PEFT itself refuses in that family.

Adapting them would make an adapter that PEFT cannot load into transformers' own model.
"""

import sys
from functools import cache, partial

from torch import nn

from ...decoder.reader import Checked
from ...upstream import peft_refuses
from .modules import Converted


def _inject_adapter(tuner: Checked, model: nn.Module, adapter_name: str, *args: object, **kwargs: object) -> object:
    config = tuner.peft_config[adapter_name]
    if str(getattr(config, "target_modules", None)).lower() == "all-linear" and peft_refuses(config, model, "out_proj"):
        given = config.exclude_modules or ()
        config.exclude_modules = rf"{given}|.*\.out_proj" if isinstance(given, str) else {*given, "out_proj"}
    return type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "model" and child is not None and (peft := sys.modules.get("peft")) is not None:
        is_tuner = isinstance(parent, peft.tuners.tuners_utils.BaseTuner)
        if is_tuner and any(isinstance(module, Converted) for module in child.modules()):
            vars(parent)["inject_adapter"] = partial(_inject_adapter, parent)


@cache
def watch_tuners() -> None:
    """PEFT asks a model nothing about its targets, so we can act only at the moment when a tuner takes it."""
    nn.modules.module.register_module_module_registration_hook(_on_submodule)
