"""Mamba2 for PyTorch, on Huawei Ascend NPUs and on CPUs."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import compat as compat
    from . import layers as layers
    from . import ops as ops
    from .engine import Engine as Engine
    from .hf import Mamba2ForCausalLM as Mamba2ForCausalLM
    from .hf import Mamba2ForSequenceClassification as Mamba2ForSequenceClassification
    from .hf import convert as convert
    from .hf.loading import load_model as load_model
    from .hf.loading import load_tokenizer as load_tokenizer
    from .nn.block import Mamba2Block as Mamba2Block
    from .nn.parallel import context_parallel as context_parallel
    from .nn.weight_decay import parameter_groups as parameter_groups
    from .profiling import profile as profile
    from .quantization import quantize as quantize
    from .state import Mamba2State as Mamba2State

# Each is imported on first use, so that the block alone needs neither transformers nor torch_npu.
_MODULES = {
    "Engine": "engine",
    "Mamba2Block": "nn.block",
    "Mamba2ForCausalLM": "hf",
    "Mamba2ForSequenceClassification": "hf",
    "Mamba2State": "state",
    "compat": "compat",
    "context_parallel": "nn.parallel",
    "convert": "hf",
    "layers": "layers",
    "load_model": "hf.loading",
    "load_tokenizer": "hf.loading",
    "ops": "ops",
    "parameter_groups": "nn.weight_decay",
    "profile": "profiling",
    "quantize": "quantization",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_MODULES[name]}", __name__)
    return module if name == _MODULES[name] else getattr(module, name)


def _is_command() -> bool:
    program = os.path.basename("".join(sys.argv[:1]))
    return program == "mamba2-npu" or (program == "-m" and __name__ in sys.orig_argv)


# Importing the package registers its ops and its state, which `torch.export.load` and `torch.load` need.
# The command loads torch only when it has work to do, so that `--help` is quick.
if not _is_command():
    import_module(".nn.block", __name__)
