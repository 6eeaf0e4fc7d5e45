"""Builds the native CPU kernels, and puts `configs/` and `kernels/` inside the package."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

DATA_FOLDERS = ("configs", "kernels")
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
        *UNSCHEDULED,
    ],
    libraries=["dl"],
    language="c++",
    py_limited_api=True,
    optional=not REQUIRED,  # without a compiler the package still installs, on the portable back end
)


@contextmanager
def noting_errors(lines: list[str]) -> Iterator[None]:
    """Adds to `lines` what child processes write to standard error, and then passes it on."""
    with tempfile.TemporaryFile() as file:
        usual = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual, 2)
            os.close(usual)
            file.seek(0)
            lines += file.read().decode(errors="replace").splitlines()
            sys.stderr.writelines(f"{line}\n" for line in lines)


class BuildNative(build_ext):
    """A failed build leaves its cause and its output in the library's place, for the package to say at first use."""

    def run(self) -> None:
        self.library = Path(self.get_ext_fullpath(native.name))  # for an editable install, it is in the checkout
        self.log = self.library.with_name("_native.log")
        self.log.unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        output: list[str] = []
        try:
            with noting_errors(output):
                super().build_extension(ext)
        except (BaseError, CCompilerError) as error:
            cause = next((line for line in output if "error:" in line.lower()), str(error))
            for stale in (self.library, Path(self.get_ext_fullpath(ext.name))):
                stale.unlink(missing_ok=True)
            self.log.parent.mkdir(parents=True, exist_ok=True)
            self.log.write_text("\n".join([cause, "", *output]), encoding="utf-8")
            raise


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
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
