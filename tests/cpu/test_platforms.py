"""The extension on other processors, with other compilers and flags, and beside other wheels of torch."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from mamba2_npu.backends.cpu import extension
from tests.cpu.driver import ARM_BUILD, FLAGS, KERNELS

# The extension without torch, which would take minutes to import under an emulator.
BARE = f"""
import importlib.util as util, sys, types
sys.modules["torch"] = types.SimpleNamespace(float32=0, bfloat16=1, float16=2, int32=3, uint8=4, __spec__=None)
native = util.module_from_spec(util.spec_from_file_location("_native", {extension.native.__file__!r}))
"""
ALONE = """
import os, torch
from mamba2_npu import ops
torch.set_num_threads(2)
x, weight = torch.randn(4, 512), torch.randn(512, 512)
torch.randn(1 << 20).exp()  # starts torch's threads
before = set(os.listdir("/proc/self/task"))
ops.linear(x, weight, backend="cpu")
print(len(set(os.listdir("/proc/self/task")) - before))
"""
# One tile of each dot product, and then code that needs what the flags allow.
TILES = """
#include <arm_sve.h>
#include "runtime.h"
#define MAMBA2_ISA baseline
#define MAMBA2_LANES 4
#include "quantized_tile.h"
namespace mamba2::baseline {
void tiles(const QuantizedWeight& weight, const InputGroup* x, float* y) {
  PlainTile<ByteDot, Code::kInt8>::run<1, 4>(weight, 0, 0, x, y, 16);
  PlainTile<MatrixDot, Code::kInt4>::run<3, 4>(weight, 0, 0, x, y, 16);
}
}
float sve_sum(const float* x) { return svaddv(svptrue_b32(), svld1(svptrue_b32(), x)); }
"""


def needed(name):
    """The program, perhaps with a version after its name as in Debian's packages."""
    found = shutil.which(name) or next(Path("/usr/bin").glob(f"{name}-[0-9]*"), None)
    if not found and not os.environ.get("CI"):
        pytest.skip(f"it needs {name}, which .ci/run installs")
    return found


def bare(code, *emulator):
    return subprocess.check_output([*emulator, sys.executable, "-S", "-c", BARE + code], text=True).split()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this machine's build")
@pytest.mark.parametrize(
    ("processor", "widest", "is_intel"),
    [
        ("Haswell", "avx2", True),
        ("Dhyana", "avx2", False),  # Hygon
        ("Haswell,vendor=CentaurHauls", "avx2", False),  # both are Zhaoxin
        ("Haswell,vendor=  Shanghai  ", "avx2", False),
        *((f"Haswell,-{feature}", "sse2", True) for feature in ("f16c", "fma", "avx2", "xsave")),
        ("Nehalem", "sse2", True),
    ],
)
def test_kernels_are_chosen_by_features(processor, widest, is_intel):
    found = bare("print(native.INSTRUCTION_SETS[0], native.IS_INTEL)", needed("qemu-x86_64"), "-cpu", processor)
    assert found == [widest, str(is_intel)]


@pytest.mark.slow
def test_the_kernels_start_no_threads_beside_those_of_torch():
    assert "torch's OpenMP threads" in extension.describe()[0]
    assert subprocess.check_output([sys.executable, "-c", ALONE], text=True).strip() == "0"


def test_a_renamed_openmp_runtime_is_found_and_no_other_is_loaded(tmp_path):
    """As in torch's wheels for aarch64, whose libraries are loaded privately."""
    runtime, library = tmp_path / "libgomp-58a43326.so.1.0.0", tmp_path / "_C.so"
    for target, source, *linked in (
        (runtime, "void GOMP_parallel(void) {}"),
        (library, "void GOMP_parallel(void); void use(void) { GOMP_parallel(); }", runtime),
    ):
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", target, "-xc", "-", "-xnone", *linked], input=source, text=True, check=True
        )
    code = f"""
import ctypes, re
print(native.use_openmp_of({bytes(library)!r}))
ctypes.CDLL({str(library)!r})
loaded = set(re.findall(r"/\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))
print(native.use_openmp_of({bytes(library)!r}), *loaded)
"""
    assert bare(code) == ["None", str(runtime), str(runtime)]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_dot_products_build_with_sve_flags(compiler, tmp_path):
    command = [needed(ARM_BUILD[0])] if compiler == "gcc" else [needed("clang++"), "--target=aarch64-linux-gnu"]
    flags = [*FLAGS, "-O2", "-mcpu=neoverse-v1", f"-I{KERNELS}", "-c", "-o", tmp_path / "tiles.o"]
    subprocess.run([*command, *flags, "-xc++", "-"], input=TILES, text=True, check=True)
    listing = subprocess.check_output([needed("aarch64-linux-gnu-objdump"), "-d", tmp_path / "tiles.o"], text=True)
    assert {"sdot", "smmla", "faddv"} <= set(listing.split())


@pytest.mark.slow
def test_clang_takes_every_file():
    flags = [*FLAGS, "-fsyntax-only", "-isystem", sysconfig.get_path("include")]
    subprocess.run([needed("clang++"), *flags, *KERNELS.glob("*.cpp")], check=True)
