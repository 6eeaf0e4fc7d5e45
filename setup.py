"""Builds the native CPU kernels, and puts `configs/` and `kernels/` inside the package."""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup

DATA_FOLDERS = ("configs", "kernels")
# Apple's compiler has no OpenMP, so there the kernels run on one thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]
# On Arm, GCC's first scheduling pass moves loads up until a tile's sums no longer fit in the registers.
UNSCHEDULED = ["-fno-schedule-insns"] if sysconfig.get_platform() == "linux-aarch64" else []
REQUIRED = os.environ.get("MAMBA2_NPU_REQUIRE_NATIVE") == "1"

native = Extension(
    "mamba2_npu.backends.cpu._native",
    sources=sorted(map(str, Path("kernels/cpu").glob("*.cpp"))),
    depends=sorted(map(str, Path("kernels/cpu").glob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=[
        "-std=c++17",
        "-O2",
        "-g0",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-fvisibility=hidden",
        *OPENMP,
        *UNSCHEDULED,
    ],
    extra_link_args=OPENMP,
    language="c++",
    py_limited_api=True,
    optional=not REQUIRED,  # without a compiler the package still installs, on the portable back end
)

data_packages = {
    f"mamba2_npu.{name}": name.replace(".", "/")
    for name in find_namespace_packages(include=[f"{folder}*" for folder in DATA_FOLDERS])
}

setup(
    packages=[*find_namespace_packages(include=["mamba2_npu*"], exclude=["*.__pycache__"]), *data_packages],
    package_dir=data_packages,
    package_data={
        "mamba2_npu": ["py.typed", "compat/entries/*/*.dist-info/METADATA"],
        **{name: ["*.*"] for name in data_packages},
    },
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
