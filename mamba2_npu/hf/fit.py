"""Whether a checkpoint fits on a device, before its weights are read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends.memory import DoesNotFit, free_bytes, size_text
from ..backends.packing import bytes_on, has_npu_groups, to_panels
from ..quantization import bits_for, kind_on
from ..utils.dtypes import FOR_NPU, QUANTIZED_BITS
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.streamed import StoredWeight, encoding_of
from .checkpoints.weights import open_weights
from .model.config import Mamba2Config

# Takes a model on the meta device and the bytes that its weights leave. Raises `DoesNotFit` if it needs more.
Check = Callable[[nn.Module, int], None]


def _stored_bytes(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> int:
    """Of a quantised checkpoint. Whether our own types have an NPU's groups shows in one row of each weight."""
    total = 0
    for tensor in checkpoint.tensors(dtype).values():
        if (encoding := encoding_of(tensor)) is None or encoding.bits == 16:
            total += tensor.shape.numel() * dtype.itemsize
        elif encoding.number:
            total += tensor.shape[:-1].numel() * encoding.row_bytes(tensor.shape[-1])
        else:
            assert isinstance(tensor, StoredWeight)
            row = tensor.read((*[0] * (len(tensor.shape) - 2), slice(0, 1)))
            total += bytes_on(device, tensor.shape, encoding.bits, has_npu_groups(*map(to_panels, row)))
    return total


def weight_bytes(
    model: nn.Module, dtype: torch.dtype, quantize: str | None, device: torch.device, packed: Checkpoint | None
) -> int:
    if packed is not None:
        return _stored_bytes(packed, dtype, device)
    is_long = quantize is not None and kind_on(device, quantize).endswith(FOR_NPU)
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
    packed: Checkpoint | None = None,
) -> None:
    """Raise `DoesNotFit`, with what would fit. model: on the meta device. packed: its files, if they are quantised."""
    if (free := free_bytes(device)) is None:
        return

    def size_in(dtype: torch.dtype, quantize: str | None) -> int:
        return weight_bytes(model, dtype, quantize, device, packed)

    def problem(dtype: torch.dtype, quantize: str | None) -> str | None:
        size = size_in(dtype, quantize)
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
    if packed is None:
        smaller |= {f"quantize={kind!r}": (dtype, kind) for kind in QUANTIZED_BITS if not kind.endswith(FOR_NPU)}
    remedies = [f"{name} ({size_text(size_in(*form))})" for name, form in smaller.items() if problem(*form) is None]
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
    """`refuse_too_large`, before any weight is read."""
    if (stored := outline(source, revision, classes, dtype, quantize)) is not None:
        refuse_too_large(source, stored.model, stored.dtype, stored.quantize, device, check, stored.packed)


class Outline(NamedTuple):
    """A checkpoint as it would be loaded, on the meta device. packed: its files, if they are quantised."""

    model: nn.Module
    dtype: torch.dtype
    quantize: str | None = None
    packed: Checkpoint | None = None


def outline(
    source: str, revision: str | None, classes: tuple[Any, Any], dtype: torch.dtype | str, quantize: str | None
) -> Outline | None:
    """None where its size is not known. classes: ours, and transformers' for a hybrid."""
    checkpoint = Checkpoint(source, {"revision": revision})
    if checkpoint.stored_as is not None:
        quantize = checkpoint.stored_as.name
    elif checkpoint.quantization:  # only its own tool knows its size
        return None
    with torch.device("meta"):
        if checkpoint.is_hybrid:
            config = checkpoint.hybrid_config()
            stored_dtype, model = config.dtype, classes[1].from_config(config, trust_remote_code=False)
        else:
            config = Mamba2Config.from_pretrained(source, **checkpoint.options)
            stored_dtype, model = config.dtype, classes[0](config)
    chosen: Any = dtype
    if dtype == "auto":
        chosen = stored_dtype or _first_dtype(checkpoint)
    chosen = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if isinstance(chosen, torch.dtype):  # or the loader will say what is wrong
        return Outline(model, chosen, quantize, checkpoint if checkpoint.stored_as else None)
    return None


def _first_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    tensors = open_weights(checkpoint.files[:1]).values()
    return next((tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point), None)
