"""What differs in transformers 5.20, the last release for Python 3.10."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import transformers
from packaging.version import Version
from torch import Tensor
from transformers.utils import ModelOutput

__all__ = [
    "CACHE_KEY",
    "CHECKPOINTING_KEY",
    "Mamba2CausalLMOutput",
    "Mamba2Output",
    "require_current_transformers",
    "slice_logits_to_keep",
]

# From 5.25 on, every model calls its cache `cache`, and recurrent states can be rolled back.
HAS_RECURRENT_ROLLBACK = Version(transformers.__version__).release >= (5, 25)
CACHE_KEY = "cache" if HAS_RECURRENT_ROLLBACK else "past_key_values"
CHECKPOINTING_KEY = "activation_checkpointing" if HAS_RECURRENT_ROLLBACK else "gradient_checkpointing"

if TYPE_CHECKING or HAS_RECURRENT_ROLLBACK:
    from transformers.modeling_utils import slice_logits_to_keep
    from transformers.models.mamba2.modeling_mamba2 import Mamba2CausalLMOutput, Mamba2Output
else:

    def slice_logits_to_keep(hidden: Tensor, kept: int | Tensor) -> Tensor:
        return hidden[:, slice(-kept, None) if isinstance(kept, int) else kept]

    @dataclass
    class Mamba2Output(ModelOutput):
        last_hidden_state: Tensor | None = None
        cache: Any = None
        hidden_states: tuple[Tensor, ...] | None = None

    @dataclass
    class Mamba2CausalLMOutput(ModelOutput):
        loss: Tensor | None = None
        logits: Tensor | None = None
        cache: Any = None
        hidden_states: tuple[Tensor, ...] | None = None

        @property
        def past_key_values(self) -> Any:
            return self.cache


def require_current_transformers(feature: str) -> None:
    if not HAS_RECURRENT_ROLLBACK:
        raise RuntimeError(
            f"{feature} needs transformers 5.25 or later, which needs Python 3.11; this is {transformers.__version__}"
        )
