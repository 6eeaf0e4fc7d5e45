"""Keeps bitsandbytes' 4-bit layers working on a processor with AVX-512 bf16."""

import sys

from torch import nn


def prevent_repacking(root: nn.Module) -> None:
    """Have every 4-bit layer under `root` keep its weights as they are stored.

    On such a processor, a layer repacks them in its first call in eval mode. That fails unless its outputs are a
    multiple of 32, which in_proj's seldom are. Where it succeeds, it rounds the scales to bf16, and no gradient passes
    through the layer afterwards.
    """
    if (layers := sys.modules.get("bitsandbytes.nn")) is None:
        return
    for module in root.modules():
        if isinstance(module, layers.Linear4bit):
            module.support_avx512bf16_for_cpu = False
