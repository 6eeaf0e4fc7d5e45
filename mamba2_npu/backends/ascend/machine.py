"""The chip and the vendor's software on this machine."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from ...utils.ascend_releases import cann_mismatch, torch_mismatch

_A2_AND_A3 = re.compile(r"Ascend910(B\d|_93)")
_950, _FIRST_CANN_FOR_950 = re.compile("Ascend950"), 9
# Of the calls in kernels/ascend/host/acl.h, those that an older CANN lacks and no kernel can do without.
LAUNCH_CALLS = (
    "aclrtBinaryLoadFromFile",
    "aclrtBinaryGetFunction",
    "aclrtKernelArgsInit",
    "aclrtKernelArgsAppend",
    "aclrtKernelArgsFinalize",
    "aclrtLaunchKernelWithConfig",
)
NO_ATB = "ATB_HOME_PATH is not set; install NNAL and source its atb/set_env.sh"


class Unavailable(RuntimeError):
    """Something that the Ascend back end needs is missing."""


@dataclass(frozen=True)
class Machine:
    """All that a build, and what its self-check found, hold for."""

    chip: str
    cann: str
    toolkit: Path | None
    atb: Path | None
    torch: str
    torch_npu: str
    processor: str

    def __str__(self) -> str:
        atb = "no ATB" if self.atb is None else f"ATB in {self.atb}"
        return f"{self.chip}, CANN {self.cann}, torch {self.torch}, torch_npu {self.torch_npu}, {atb}"

    @property
    def has_our_cube(self) -> bool:
        """The 950 keeps the vector instructions that we use, but lays out the cube's operands in another way."""
        return bool(_A2_AND_A3.match(self.chip))

    def ascendc_cmake(self) -> Path:
        """The toolkit's CMake module, which has moved between CANN versions."""
        if self.toolkit is None:
            raise Unavailable("ASCEND_HOME_PATH is not set; install the CANN toolkit and source its set_env.sh")
        major = self.cann.partition(".")[0]
        if _950.match(self.chip) and major.isdigit() and int(major) < _FIRST_CANN_FOR_950:
            raise Unavailable(
                f"CANN {self.cann} cannot compile for {self.chip}; install {_FIRST_CANN_FOR_950}.0 or later"
            )
        for folder in (f"{self.processor}-linux", "tools", "compiler"):
            module = self.toolkit / folder / "tikcpp" / "ascendc_kernel_cmake" / "ascendc.cmake"
            if module.is_file():
                return module
        raise Unavailable(f"{self.toolkit} has no AscendC compiler (ascendc.cmake); install the whole CANN toolkit")


def check_launch_calls() -> None:
    runtime = ctypes.CDLL("libascendcl.so")
    if missing := [name for name in LAUNCH_CALLS if not hasattr(runtime, name)]:
        raise Unavailable(f"libascendcl.so has no {', '.join(missing)}; install the CANN toolkit, 8.3 or later")


def mismatches() -> list[str]:
    """Where the installed CANN, torch and torch_npu do not belong together."""
    if find_spec("torch_npu") is None:
        return []
    torch_npu = version("torch_npu")
    found = [torch_mismatch(torch.__version__, torch_npu)]
    with suppress(Unavailable):  # without a device, CANN's version is not known
        found.append(cann_mismatch(detect().cann, torch_npu))
    return [line for line in found if line is not None]


def _folder_in(variable: str) -> Path | None:
    """Resolved, since the vendor's set_env.sh goes through a `latest` link that an upgrade moves."""
    return Path(os.environ[variable]).resolve() if os.environ.get(variable) else None


def detect() -> Machine:
    if find_spec("torch_npu") is None:
        raise Unavailable("torch_npu is not installed")
    try:
        torch_npu = import_module("torch_npu")
    except ImportError as error:
        raise Unavailable(f"torch_npu does not load ({error}); install CANN and source its set_env.sh") from error
    if not torch_npu.npu.is_available():
        raise Unavailable("torch_npu sees no NPU")
    chip = torch_npu.npu.get_device_name(torch_npu.npu.current_device())
    if not (_A2_AND_A3.match(chip) or _950.match(chip)):
        raise Unavailable(f"the kernels are for Atlas A2, A3 and Ascend 950 chips, and this one is {chip}")
    return Machine(
        chip=chip,
        cann=torch_npu.npu.utils.get_cann_version("CANN") or "of unknown version",
        toolkit=_folder_in("ASCEND_HOME_PATH"),
        atb=_folder_in("ATB_HOME_PATH"),
        torch=torch.__version__,
        torch_npu=torch_npu.__version__,
        processor=platform.machine(),
    )
