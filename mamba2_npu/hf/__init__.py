"""Mamba2 for the transformers ecosystem: models, checkpoint layouts, and `convert` for other people's models."""

# ruff: noqa: E402
from ..utils.model_libraries import require_model_libraries

require_model_libraries()  # before an import fails on a name that an old release lacks

from .cache import Mamba2Cache
from .hybrids import convert
from .model.backbone import Mamba2Model
from .model.config import Mamba2Config
from .model.heads import Mamba2ForCausalLM, Mamba2ForSequenceClassification

__all__ = [
    "Mamba2Cache",
    "Mamba2Config",
    "Mamba2ForCausalLM",
    "Mamba2ForSequenceClassification",
    "Mamba2Model",
    "convert",
]
