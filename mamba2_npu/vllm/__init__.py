"""The vLLM plugin. vLLM calls `register` in each of its processes, through the entry point `mamba2_npu`."""

from importlib import import_module

from ..backends import NATIVE_FOR_DEVICE
from .support import unsupported_release


def register() -> None:
    """On an NPU or a CPU, have vLLM build our Mamba2 mixer and gated norm in place of its own."""
    import vllm
    from vllm.logger import init_logger
    from vllm.platforms import current_platform

    if current_platform.device_type not in NATIVE_FOR_DEVICE:
        return
    if (reason := unsupported_release(vllm.__version__)) is not None:
        init_logger("vllm.mamba2_npu").warning_once("mamba2_npu is off: %s", reason)
        return
    import_module(".layers", __name__)  # importing registers them, and happens only once
