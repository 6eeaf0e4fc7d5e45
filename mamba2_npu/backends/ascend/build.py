"""Compiling the binding and the kernels into the user's cache, and what their self-check found.

Each file is named by a digest of all that went into it, so a stale one is never used.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ...utils.resources import cache_dir, data_dir
from .machine import NO_ATB, Machine, Unavailable, detect
from .timing import Timing

HOST_FOLDERS = ("host", "atb")
COMPILER_LAUNCHERS = ("ccache", "sccache", "distcc")
BUILD_VARIABLES = re.compile(r"CMAKE_\w+|CC|(C|CXX|CPP|LD|MAKE|GNUMAKE)FLAGS|CPATH|DESTDIR")
_ATB_RECORD = "atb-home.txt"


class CompileError(RuntimeError):
    """A compiler refused a source file."""


class OtherCube(CompileError):
    """The kernel is not compiled for this chip."""

    REASON = "it uses the cube cores of an A2 or A3"


class NotBuilt(Unavailable):
    """The back end could run on this machine, once it is built."""


def cache_folder() -> Path:
    """The user's cache; where that cannot be made, as in a read-only home, a private temporary folder."""
    default = cache_dir()
    if os.environ.get("MAMBA2_NPU_CACHE"):
        return default
    with suppress(OSError):
        default.mkdir(parents=True, exist_ok=True)
        if os.access(default, os.W_OK) or any(default.iterdir()):  # a read-only one serves if it holds a build
            return default
    private = Path(tempfile.gettempdir()).resolve() / f"mamba2-npu-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    status = private.lstat()  # code is loaded from here, so nobody else may have made it
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise Unavailable(f"{default} cannot be made, and {private} is not private; set MAMBA2_NPU_CACHE")
    return private


def _digest(*parts: object, files: Iterable[Path] = ()) -> str:
    digest = hashlib.sha256(repr(parts).encode())
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]


def _compiler() -> list[str]:
    """The user's C++ compiler, without a launcher such as ccache."""
    words = shlex.split(os.environ.get("CXX") or "")
    return [word for word in words if Path(word).name not in COMPILER_LAUNCHERS] or ["g++"]


def _environment() -> dict[str, str]:
    """The toolkit's scripts parse the commands that CMake writes, and fail on another generator or a launcher."""
    kept = {name: value for name, value in os.environ.items() if not BUILD_VARIABLES.fullmatch(name)}
    return kept | {"CXX": shlex.join(_compiler()), "CMAKE_GENERATOR": "Unix Makefiles", "CCACHE_DISABLE": "1"}


def _run(command: Sequence[object], log: Path, subject: str) -> None:
    with log.open("a") as output:
        words = [str(word) for word in command]
        print(shlex.join(words), file=output, flush=True)
        if subprocess.run(words, stdout=output, stderr=subprocess.STDOUT, env=_environment()).returncode:
            raise CompileError(f"{subject} did not compile; see {log}")


def _uses_cube(file: Path, root: Path) -> bool:
    included = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
    return file.name == "cube.h" or any(_uses_cube(root / name, root) for name in included if (root / name).is_file())


def binding_headers(torch_root: Path, npu_root: Path) -> list[str]:
    """The flags that find the headers of these two packages. torch_npu's include its own copy of ACL's."""
    folders = [torch_root / "include", npu_root / "include", npu_root / "include/third_party/acl/inc"]
    return [f"-isystem{folder}" for folder in folders]


class Build:
    """The files that belong to these sources on this machine, whether or not they exist yet."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.is_borrowed = False  # see `current`
        self.sources = data_dir("kernels") / "ascend"
        self.folder = cache_folder() / "ascend" / f"{machine.chip}-{_digest(machine)}"
        code = [*self.sources.rglob("*.cpp"), *self.sources.rglob("*.h")]
        host = [file for file in code if file.parent.name in HOST_FOLDERS]
        shared = [file for file in code if file.suffix == ".h" and file not in host] + [self.sources / "CMakeLists.txt"]
        self.binding = self.folder / f"binding-{_digest(self._binding_flags(), files=host)}.so"
        self.kernels = {
            f"{file.parent.name}/{file.stem}": self.folder / f"{file.stem}-{_digest(files=[file, *shared])}.o"
            for file in sorted(code)
            if file.suffix == ".cpp" and file not in host
            if machine.has_our_cube or not _uses_cube(file, self.sources)
        }
        # The launchers choose the tiling, so they are part of what was checked.
        checked = _digest(self.binding, self.kernels, files=Path(__file__).parent.rglob("*.py"))
        self._verdicts = self.folder / f"verdicts-{checked}.json"
        self._lock = FileLock(self.folder / "lock")

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Keeps other builds out. Gives whether one of them saved its verdicts while this one waited."""

        def saved_at() -> int | None:
            return self._verdicts.stat().st_mtime_ns if self._verdicts.exists() else None

        before = saved_at()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise Unavailable(f"cannot build in {self.folder} ({error.strerror}); set MAMBA2_NPU_CACHE") from error
        try:
            yield saved_at() != before
        finally:
            self._lock.release()

    def compile(self, jobs: int, progress: Callable[[str], None] = lambda line: None) -> None:
        """Build what is missing. A kernel that does not compile costs only itself, and leaves its log."""
        self.machine.ascendc_cmake()
        for tool, package in (("cmake", "CMake"), ("make", "GNU make"), (_compiler()[0], "g++, or set CXX")):
            if shutil.which(tool) is None:
                raise Unavailable(f"{tool} is not on the PATH; install {package}")

        def make(name: str, target: Path, recipe: Callable[[Path, Path], Path]) -> None:
            if target.exists():
                return
            log = target.with_suffix(".log")
            log.unlink(missing_ok=True)
            # Not under the cache, whose path may have a space: the toolkit's scripts split their commands there.
            with tempfile.TemporaryDirectory() as scratch:
                if " " in scratch:
                    raise Unavailable(f"CANN cannot compile in {scratch}; set TMPDIR to a path without spaces")
                try:
                    Path(shutil.copy(recipe(Path(scratch), log), target.with_suffix(".part"))).replace(target)
                    progress(f"compiled {name}")
                except CompileError as error:
                    if target == self.binding:
                        raise
                    progress(str(error))

        with self.locked(), ThreadPoolExecutor(jobs) as pool:
            tasks = [pool.submit(make, "the binding", self.binding, self._compile_binding)]
            for name, binary in self.kernels.items():
                tasks.append(pool.submit(make, f"{name}.cpp", binary, partial(self._compile_kernel, name)))
            for task in tasks:
                task.result()

    def kernel_binary(self, name: str) -> Path:
        if (binary := self.kernels.get(name)) is None:
            raise OtherCube(OtherCube.REASON)
        if not binary.exists():
            raise CompileError(f"{name}.cpp did not compile; see {binary.with_suffix('.log')}")
        return binary

    def verdicts(self) -> dict[str, str | None]:
        """For each check, why it failed, or None if it passed."""
        verdicts: dict[str, str | None] = self._findings()["verdicts"]
        return verdicts | {name: NO_ATB for name in verdicts if self.is_borrowed and name.startswith("atb_")}

    def timings(self) -> dict[str, list[Timing]]:
        """For each check that passed, its times beside torch's."""
        return {check: [Timing(*row) for row in rows] for check, rows in self._findings()["timings"].items()}

    def _findings(self) -> dict[str, Any]:
        try:
            self.binding.stat()
            return json.loads(self._verdicts.read_text())
        except (FileNotFoundError, ValueError):
            raise NotBuilt(f"not built and checked for {self.machine}; run `mamba2-npu build-ascend`") from None

    def save_verdicts(
        self, verdicts: Mapping[str, str | None], timings: Mapping[str, list[Timing]] | None = None
    ) -> None:
        unfinished = self._verdicts.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({"verdicts": verdicts, "timings": timings or {}}, indent=1))
        unfinished.replace(self._verdicts)
        if self.machine.atb is not None:
            (self.folder / _ATB_RECORD).write_text(str(self.machine.atb))

    def is_checked(self) -> bool:
        return self.binding.exists() and self._verdicts.exists()

    def _binding_flags(self) -> list[str]:
        standard = "c++20" if torch.__version__ >= "2.12" else "c++17"
        return [f"-std={standard}", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}", "-O1", "-fPIC"]

    def _compile_binding(self, scratch: Path, log: Path) -> Path:
        torch_root, npu_root = (Path(import_module(name).__path__[0]) for name in ("torch", "torch_npu"))
        compiler = [*_compiler(), *self._binding_flags(), "-Wall", "-Wextra", f"-I{self.sources}"]

        # ATB's headers need the toolkit's ACL headers, and torch_npu's need its own copy of them.
        adapter = [*compiler, "-c", "-o", scratch / "adapter.o"]
        if self.machine.atb is not None:
            headers = [f"-isystem{root}/include" for root in (self.machine.atb, self.machine.toolkit)]
            with suppress(CompileError):  # costs only ATB's operations, whose checks then fail
                _run([*adapter, *headers, self.sources / "atb/adapter.cpp"], log, "atb/adapter.cpp")
        if not (scratch / "adapter.o").exists():
            _run([*adapter, self.sources / "atb/absent.cpp"], log, "the binding")

        sources = [*sorted(self.sources.glob("host/*.cpp")), self.sources / "atb/registry.cpp", scratch / "adapter.o"]
        headers = binding_headers(torch_root, npu_root)
        libraries = [f"-L{torch_root}/lib", f"-L{npu_root}/lib", "-ltorch_npu", "-ltorch_cpu", "-lc10", "-ldl"]
        binding = scratch / "binding.so"
        link = ["-shared", "-pthread", "-Wl,--no-undefined", "-o", binding]
        _run([*compiler, *headers, *link, *sources, *libraries], log, "the binding")
        return binding

    def _compile_kernel(self, name: str, scratch: Path, log: Path) -> Path:
        settings = {
            "ASCENDC_CMAKE": self.machine.ascendc_cmake(),
            "ASCEND_CANN_PACKAGE_PATH": self.machine.toolkit,
            "SOC_VERSION": self.machine.chip,
            "KERNEL_SOURCE": self.sources / f"{name}.cpp",
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": scratch,
        }
        options = [f"-D{key}={value}" for key, value in settings.items()]
        _run(["cmake", "-S", self.sources, "-B", scratch / "cmake", *options], log, f"{name}.cpp")
        _run(["cmake", "--build", scratch / "cmake"], log, f"{name}.cpp")
        binary = scratch / "fatbin" / "kernel" / "kernel.o"
        if not binary.exists():
            raise CompileError(f"the toolkit made no binary of {name}.cpp; see {log}")
        return binary


@cache
def current() -> Build:
    """Without ATB's set_env.sh, a build that was made with it still serves for all but ATB's operations."""
    own = Build(machine := detect())
    if machine.atb is None and not own.is_checked():
        for record in sorted(own.folder.parent.glob(f"*/{_ATB_RECORD}")):
            if (other := Build(replace(machine, atb=Path(record.read_text())))).is_checked():
                other.machine, other.is_borrowed = machine, True
                return other
    return own
