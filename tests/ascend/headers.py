"""Compiles the binding and the ATB adapter against the headers of one torch_npu wheel for each CANN release.

The wheels are those for Arm, since its torch is a small CPU build. Nothing is linked or run.
"""

import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mamba2_npu.backends.ascend.build import binding_headers
from mamba2_npu.utils.ascend_releases import TORCH_NPU_FOR_CANN

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kernels/ascend"
TORCH = "2.7.1"  # the one release that has a torch_npu for every CANN
CANN_RELEASES = ("8.3", "8.5", "9.0", "9.1")


def headers_of(package, release):
    """The package's folder, with nothing but its headers."""
    folder = ROOT / "build/ascend/headers" / f"{package}-{release}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            platforms = [f"--platform={name}_aarch64" for name in ("manylinux_2_28", "manylinux2014")]
            download = ["download", "--quiet", "--no-deps", "--python-version=3.11", *platforms, "--dest", scratch]
            subprocess.run([sys.executable, "-m", "pip", *download, f"{package}=={release}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(f"{package}/include/")])
            Path(scratch, package).rename(folder)
    return folder


def compiles(cann, torch_root):
    release = next(release for release in TORCH_NPU_FOR_CANN[cann] if release.startswith(TORCH))
    npu_root = headers_of("torch_npu", release)
    compiler = ["g++", "-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
    binding = [*binding_headers(torch_root, npu_root), *SOURCES.glob("host/*.cpp"), SOURCES / "atb/registry.cpp"]
    # The wheel's copy of ACL's headers stands in for the toolkit's. It has none of ATB's.
    includes = (ROOT / "tests/ascend/standin/include", npu_root / "include/third_party/acl/inc")
    adapter = [*(f"-isystem{folder}" for folder in includes), SOURCES / "atb/adapter.cpp"]
    passed = all(subprocess.run([*compiler, *part]).returncode == 0 for part in (binding, adapter))
    print(f"CANN {cann}, torch_npu {release}: {'compiles' if passed else 'DOES NOT COMPILE'}", flush=True)
    return passed


if __name__ == "__main__":
    torch_root = headers_of("torch", TORCH)
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(lambda cann: compiles(cann, torch_root), CANN_RELEASES))))
