"""A device's free memory."""

import torch

# Left to the runtime, for its kernels and their workspaces, and to the allocator's rounding.
RUNTIME_BYTES = 512 * 2**20


class DoesNotFit(ValueError):
    """Something needs more memory than the device has free."""


def free_bytes(device: torch.device) -> int | None:
    """What new tensors may take. None for a CPU, whose system pages memory in and out as it is needed."""
    if device.type not in ("npu", "cuda"):
        return None
    accelerator = torch.get_device_module(device)
    index = accelerator.current_device() if device.index is None else device.index  # an older torch_npu insists on one
    free, stats = accelerator.mem_get_info(index)[0], accelerator.memory_stats(index)
    reserved, active, fragments = (
        stats.get(f"{kind}_bytes.all.current", 0) for kind in ("reserved", "active", "inactive_split")
    )
    return max(free + reserved - active - fragments - RUNTIME_BYTES, 0)


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
