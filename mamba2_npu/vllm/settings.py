"""What a model's config says about its mixers, where transformers obeys it and vLLM's own layer does not."""

import math
from typing import TYPE_CHECKING

from ..ops.checks import step_size_range

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def dt_limit(model: "PreTrainedConfig") -> tuple[float, float]:
    if model.model_type == "zamba2":
        return step_size_range((model.time_step_min, math.inf))
    limit = getattr(model, "time_step_limit", None) or (0, math.inf)
    return step_size_range([float(bound) for bound in limit])  # "Infinity" may be a string


def norm_before_gate(model: "PreTrainedConfig") -> bool:
    return bool(model.model_type == "falcon_h1" and model.mamba_rms_norm and model.mamba_norm_before_gate)
