"""The names of dtypes, which every command, recipe and loader spells alike."""

from typing import Any

SHORT_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
NAMES = ("auto", *SHORT_NAMES, *SHORT_NAMES.values())
FOR_NPU = "-npu"  # such a type has the longer groups that an NPU's fast GEMMs take
QUANTIZED_BITS = {"int8": 8, "int4": 4, f"int8{FOR_NPU}": 8, f"int4{FOR_NPU}": 4}


def torch_name(dtype: Any) -> Any:
    """torch's name for a short one such as "bf16". Any other value is returned as it is."""
    return next((name for name, short in SHORT_NAMES.items() if dtype == short), dtype)
