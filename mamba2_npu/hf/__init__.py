"""Mamba2 for the transformers ecosystem: models, checkpoint layouts, and `convert` for other people's models."""

from .cache import Mamba2Cache
from .config import Mamba2Config
from .hybrids import convert
from .model import Mamba2ForCausalLM, Mamba2ForSequenceClassification, Mamba2Model

__all__ = [
    "Mamba2Cache",
    "Mamba2Config",
    "Mamba2ForCausalLM",
    "Mamba2ForSequenceClassification",
    "Mamba2Model",
    "convert",
]
