"""Whether a checkpoint fits on a device, before its weights are read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from ..backends.memory import DoesNotFit, free_bytes, size_text
from ..backends.packing import bytes_on
from ..families import HYBRIDS
from ..quantization import bits_for, kind_on
from ..utils.dtypes import FOR_NPU, QUANTIZED_BITS
from .checkpoints.compressed import has_long_groups, is_ours
from .checkpoints.hub import hub_options
from .checkpoints.sources import read_config
from .checkpoints.weights import open_weights, weight_files
from .model.config import Mamba2Config

# Takes a model on the meta device and the bytes that its weights leave. Raises `DoesNotFit` if it needs more.
Check = Callable[[nn.Module, int], None]


def weight_bytes(
    model: nn.Module, dtype: torch.dtype, quantize: str | None, device: torch.device, is_packed: bool
) -> int:
    """is_packed: the files are quantised, and so keep their groups on any device."""
    is_long = quantize is not None and (quantize if is_packed else kind_on(device, quantize)).endswith(FOR_NPU)
    total = 0
    for name, weight in model.named_parameters():
        if quantize is None or (bits := bits_for(name, weight.shape, quantize)) is None:
            total += weight.numel() * dtype.itemsize
        else:
            total += bytes_on(device, weight.shape, bits, is_long)
    return total


def refuse_too_large(
    source: str,
    model: nn.Module,
    dtype: torch.dtype,
    quantize: str | None,
    device: torch.device,
    check: Check | None = None,
    is_packed: bool = False,
) -> None:
    """Raise `DoesNotFit`, with what would fit. model: on the meta device. is_packed: the files are quantised."""
    if (free := free_bytes(device)) is None:
        return

    def problem(dtype: torch.dtype, quantize: str | None) -> str | None:
        size = weight_bytes(model, dtype, quantize, device, is_packed)
        text = f"its weights take {size_text(size)} in {quantize or str(dtype).removeprefix('torch.')}"
        if size > free:
            return text
        try:
            if check is not None:
                check(model.to(dtype), free - size)
        except DoesNotFit as error:
            return f"{text}. Then {error}"
        return None

    if (cause := problem(dtype, quantize)) is None:
        return
    smaller: dict[str, tuple[torch.dtype, str | None]] = {}
    if dtype.itemsize > 2:
        smaller["a 16-bit dtype"] = torch.bfloat16, quantize
    if not is_packed:
        smaller |= {f"quantize={kind!r}": (dtype, kind) for kind in QUANTIZED_BITS if not kind.endswith(FOR_NPU)}
    remedies = [
        f"{name} ({size_text(weight_bytes(model, *form, device, is_packed))})"
        for name, form in smaller.items()
        if problem(*form) is None
    ]
    advice = f"The model would fit with {' or '.join(remedies)}" if remedies else "No smaller type of weights would fit"
    raise DoesNotFit(f"{source} does not fit on {device}, which has {size_text(free)} for it: {cause}. {advice}")


def check_checkpoint(
    source: str,
    revision: str | None,
    classes: tuple[Any, Any],
    dtype: torch.dtype | str,
    quantize: str | None,
    device: torch.device,
    check: Check | None,
) -> None:
    """`refuse_too_large`, before any weight is read. classes: ours, and transformers' for a hybrid."""
    values = read_config(source, revision=revision)[0]
    options: dict[str, Any] = hub_options({"revision": revision})
    if stored_as := values.get("quantization_config"):
        if not is_ours(stored_as):  # only its own tool knows its size
            return
        groups = (stored_as.get("config_groups") or {}).values()
        quantize = next((f"int{group['weights']['num_bits']}" for group in groups), quantize)
        if quantize in ("int8", "int4") and has_long_groups(open_weights(weight_files(source, options))):
            quantize += FOR_NPU
    with torch.device("meta"):
        if values.get("model_type") in HYBRIDS:
            config = AutoConfig.from_pretrained(source, trust_remote_code=False, **options)
            vars(config).pop("quantization_config", None)
            stored_dtype, model = config.dtype, classes[1].from_config(config, trust_remote_code=False)
        else:
            config = Mamba2Config.from_pretrained(source, **options)
            stored_dtype, model = config.dtype, classes[0](config)
    chosen: Any = dtype
    if dtype == "auto":
        chosen = stored_dtype or _first_dtype(source, options)
    chosen = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if isinstance(chosen, torch.dtype):  # or the loader will say what is wrong
        refuse_too_large(source, model, chosen, quantize, device, check, bool(stored_as))


def _first_dtype(source: str, options: dict[str, str]) -> torch.dtype | None:
    tensors = open_weights(weight_files(source, options)[:1]).values()
    return next((tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point), None)
