"""int8 and int4 weights: their rounding, the tensor that holds them, and the choice of a model's weights."""

from .model import (
    bits_for,
    checked_bits,
    is_quantized,
    is_vocabulary,
    kind_on,
    prepare,
    quantize,
    quantized_kind,
    released_kind,
    rounded_rows,
)
from .weight import QuantizedWeight

__all__ = [
    "QuantizedWeight",
    "bits_for",
    "checked_bits",
    "is_quantized",
    "is_vocabulary",
    "kind_on",
    "prepare",
    "quantize",
    "quantized_kind",
    "released_kind",
    "rounded_rows",
]
