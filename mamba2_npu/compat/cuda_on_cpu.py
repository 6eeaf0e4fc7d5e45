"""Makes torch take the CPU wherever it is asked for CUDA.

It wraps the functions that take a device. A `TorchFunctionMode` would need no list of them, but it would slow every
op, and reach neither other threads nor a backward.
"""

import inspect
import os
import site
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Self

import torch
from torch import Tensor, nn

from .. import upstream

_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full
    full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like randint
    randint_like randn randn_like randperm range scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices
    zeros zeros_like"""
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_CPU = torch.device("cpu")
_OWN_FOLDERS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_Generator = torch.Generator


def _on_cpu(device: object) -> object:
    """The CPU in place of a CUDA device or a bare index, and anything else unchanged."""
    if isinstance(device, torch.device):
        return _CPU if device.type == "cuda" else device
    return "cpu" if type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda") else device


def _redirect(owner: object, name: str, position: int | None = None, keyword: str = "device") -> None:
    """Wrap a function whose device is the argument `keyword`, which may also be given at `position`."""
    function = getattr(owner, name)

    @wraps(function)
    def redirected(*args: object, **kwargs: object) -> object:
        if position is not None and len(args) > position:
            args = (*args[:position], _on_cpu(args[position]), *args[position + 1 :])
        if keyword in kwargs:
            kwargs[keyword] = _on_cpu(kwargs[keyword])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)

    if isinstance(owner, ModuleType):  # so that pickle finds it
        redirected.__module__, redirected.__qualname__ = owner.__name__, name
    upstream.script_like(redirected, function)
    setattr(owner, name, redirected)


class _LikeGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_LikeGenerator):
    def __new__(cls, device: torch.device | str | int = "cpu") -> torch.Generator:  # type: ignore[misc]
        return _Generator(_on_cpu(device))  # type: ignore[arg-type]


def _patch_tensors() -> None:
    with torch.device("cpu"):  # this context lists the factories once, and must find the unwrapped ones
        torch.empty(0)
    for owner, names in ((torch, _FACTORIES), (torch.fft, "fftfreq rfftfreq"), (Tensor, _METHODS)):
        for name in names.split():
            _redirect(owner, name)
    _redirect(Tensor, "to", 1)
    _redirect(nn.Module, "to", 1)
    _redirect(upstream.DeviceContext, "__init__", 1)
    convert = Tensor.type

    def cuda(
        self: Tensor,
        device: object = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Tensor:
        return self.cpu(memory_format=memory_format)

    def to_type(self: Tensor, dtype: object = None, non_blocking: bool = False) -> object:
        return convert(self, dtype.replace(".cuda.", ".") if isinstance(dtype, str) else dtype, non_blocking)  # type: ignore[call-overload]

    _replace(Tensor, cuda=cuda, type=to_type, pin_memory=lambda self, device=None: self, record_stream=_do_nothing)
    upstream.allow_on_lazy_parameters(Tensor.to)
    _replace(torch, Generator=Generator)
    _replace(torch.cuda, **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES.split()})
    # For checkpoints from a GPU, and for a `map_location`. The lowest number is asked first.
    torch.serialization.register_package(
        0, _do_nothing, lambda storage, location: storage if location.startswith("cuda") else None
    )
    for storage in (torch.UntypedStorage, torch.TypedStorage):  # a `map_location` may also be a function that calls it
        _replace(storage, cuda=lambda self, device=None, non_blocking=False: self)


def _patch_mixed_precision() -> None:
    start = torch.autocast.__init__

    @wraps(start)
    def start_on_cpu(
        self: torch.autocast, device_type: str, dtype: torch.dtype | None = None, *args: bool, **kwargs: bool
    ) -> None:
        if _on_cpu(device_type) != device_type:  # CUDA's default dtype is fp16, and the CPU's bf16
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        start(self, device_type, dtype, *args, **kwargs)

    _replace(torch.autocast, __init__=start_on_cpu)
    start_scaler = torch.GradScaler.__init__

    @wraps(start_scaler)
    def start_scaler_on_cpu(self: torch.GradScaler, device: str = "cuda", *args: float, **kwargs: float) -> None:
        start_scaler(self, _on_cpu(device), *args, **kwargs)  # type: ignore[arg-type]

    _replace(torch.GradScaler, __init__=start_scaler_on_cpu)
    for name in ("custom_fwd", "custom_bwd"):
        _redirect(torch.amp, name, keyword="device_type")


def _patch_distributed() -> None:
    start_group, start_parallel = torch.distributed.init_process_group, nn.parallel.DistributedDataParallel.__init__

    @wraps(start_group)
    def init_process_group(backend: str | None = None, *args: object, **kwargs: object) -> None:
        kwargs.pop("device_id", None)
        start_group("gloo" if "nccl" in str(backend).lower() else backend, *args, **kwargs)  # type: ignore[arg-type]

    @wraps(start_parallel)
    def start_without_devices(
        self: nn.Module,
        module: nn.Module,
        device_ids: object = None,
        output_device: object = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        start_parallel(self, module, None, None, *args, **kwargs)  # type: ignore[arg-type]

    _replace(torch.distributed, init_process_group=init_process_group)
    _replace(nn.parallel.DistributedDataParallel, __init__=start_without_devices)


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _do_nothing(*args: object, **kwargs: object) -> None:
    """The CPU has finished an op when its call returns, so there is nothing to wait for or to order."""


class Event(torch.Event):
    """`torch.cuda.Event`, on the host's clock."""

    wait = synchronize = __init__ = _do_nothing

    def __new__(cls, *args: bool, **kwargs: bool) -> Self:
        return super().__new__(cls, "cpu")

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Self) -> float:  # type: ignore[override]
        return 1000 * (end_event.seconds - self.seconds)


class Stream(torch.Stream):
    """`torch.cuda.Stream`, on which all work runs at once."""

    wait_event = wait_stream = synchronize = __init__ = __enter__ = __exit__ = _do_nothing  # type: ignore[assignment]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return super().__new__(cls, "cpu")

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record()
        return event


class Device(nullcontext):
    """`torch.cuda.device`."""

    def __init__(self, device: object) -> None:
        super().__init__()


def _memory(pages: str) -> int:
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE")


def _properties(device: object = None) -> SimpleNamespace:
    memory = _memory("SC_PHYS_PAGES")
    return SimpleNamespace(name="CPU", total_memory=memory, major=0, minor=0, multi_processor_count=os.cpu_count())


def _for_the_script(function: Callable[[], object], answer: object) -> Callable[[], object]:
    """`function`, which gives `answer` to all but installed libraries. They would go on to use CUDA's driver."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), *_OWN_FOLDERS)

    @wraps(function)
    def pretended() -> object:
        caller = frame.f_back if (frame := inspect.currentframe()) else None
        return function() if caller is None or caller.f_code.co_filename.startswith(libraries) else answer

    return pretended


def patch_torch(pretend: bool) -> None:
    """pretend: whether `torch.cuda` also tells the script that there is a GPU."""
    _patch_tensors()
    _patch_mixed_precision()
    if torch.distributed.is_available():
        _patch_distributed()
    idle = """init ipc_collect set_device synchronize reset_accumulated_memory_stats reset_max_memory_allocated
        reset_max_memory_cached reset_peak_memory_stats"""
    markers = "mark", "range_end", "range_pop", "range_push", "range_start"
    _replace(torch.cuda.nvtx, **dict.fromkeys(markers, _do_nothing))
    _replace(
        torch.cuda,
        **{name: lambda device=None: None for name in idle.split()},  # the compiler tells them apart by identity
        Event=Event,
        Stream=Stream,
        device=Device,
        stream=lambda stream: nullcontext(),
        current_stream=lambda device=None: Stream(),
        default_stream=lambda device=None: Stream(),
        current_device=lambda: 0,
        get_device_properties=_properties,
        mem_get_info=lambda device=None: (_memory("SC_AVPHYS_PAGES"), _memory("SC_PHYS_PAGES")),
        memory_summary=lambda device=None, abbreviated=False: "No CUDA memory is in use: the CPU takes its place.",
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda new_state, device=None: torch.set_rng_state(new_state),
    )
    if pretend:
        _replace(
            torch.cuda,
            is_available=_for_the_script(torch.cuda.is_available, True),
            device_count=_for_the_script(torch.cuda.device_count, 1),
        )
