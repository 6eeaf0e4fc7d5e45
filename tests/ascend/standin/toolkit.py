"""Lays out a stand-in CANN and ATB installation for the installed torch_npu. Imports neither torch nor it."""

import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
WHEEL = Path(find_spec("torch_npu").submodule_search_locations[0])
ACL_HEADERS = WHEEL / "include/third_party/acl/inc"
COMPILE = ["g++", "-std=c++17", "-fPIC", "-shared", "-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations"]
FORWARDING_LIBRARIES = (
    "hccl",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "msprofiler",
    "ascend_hal",
    "opapi",
)


def _loud_stubs():
    """The wheel binds all its symbols at load time, so those that the stand-in lacks must exist too."""
    binaries = [WHEEL / "lib/libtorch_npu.so", WHEEL / "lib/libtensorpipe.so", *WHEEL.glob("_C*.so")]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    stub = '__attribute__((weak)) int {0}() {{ fputs("stand-in: no {0}\\n", stderr); return 500000; }}\n'
    names = sorted(set(re.findall(r" ((?:acl|rt[A-Z]|Msprof|Hccl)\w+)", imported)))
    return '#include <cstdio>\nextern "C" {\n' + "".join(map(stub.format, names)) + "}\n"


def _lay_out(home):
    libraries, atb, plugin = home / "lib64", home / "atb", home / "python/standin-0.dist-info"
    module = home / "compiler/tikcpp/ascendc_kernel_cmake"
    for folder in (libraries, atb / "lib", plugin, module, home / "opp", home / "runtime"):
        folder.mkdir(parents=True)
    (home / "include").symlink_to(ACL_HEADERS)
    (atb / "include").symlink_to(HERE / "include")
    shutil.copy(HERE / "ascendc.cmake", module)

    # `import torch` loads this entry point, so child processes get the built-in ops too.
    (plugin / "METADATA").write_text("Name: standin\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[torch.backends]\nstandin = tests.ascend.standin.builtin_ops:install\n")

    (home / "stubs.cpp").write_text(_loud_stubs())
    compile_ = [*COMPILE, f"-isystem{ACL_HEADERS}", f"-I{HERE / 'include'}"]
    if "aclrtSetStreamAttribute" in (ACL_HEADERS / "acl/acl_rt.h").read_text():
        compile_.append("-DSTANDIN_CURRENT_HEADERS")
    runtime = [file for file in (HERE / "src").glob("*.cpp") if file.stem != "atb"]
    uses_runtime = [f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl"]
    subprocess.run([*compile_, *runtime, home / "stubs.cpp", "-o", libraries / "libascendcl.so"], check=True)
    subprocess.run([*compile_, "-O2", HERE / "src/atb.cpp", *uses_runtime, "-o", atb / "lib/libatb.so"], check=True)
    for name in FORWARDING_LIBRARIES:
        subprocess.run([*COMPILE, "-xc++", os.devnull, *uses_runtime, "-o", libraries / f"lib{name}.so"], check=True)


def _listed_cann():
    """The CANN that the vendor lists for this torch_npu, which turns some of its features on by that version."""
    table = runpy.run_path(ROOT / "mamba2_npu/utils/ascend_releases.py")["TORCH_NPU_FOR_CANN"]
    series = next((series for series in table if version("torch_npu") in table[series]), [*table][-1])
    return "8.3.RC1" if series == "8.3" else f"{series}.0"


def environment():
    """The variables that the vendor's set_env.sh would set, after building whatever is stale."""
    sources = sorted([*(HERE / "src").iterdir(), *(HERE / "include").rglob("*.h"), HERE / "ascendc.cmake"])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)]) + bytes(WHEEL))
    output = ROOT / "build" / "ascend" / version("torch_npu")
    output.mkdir(parents=True, exist_ok=True)
    home, stamp = output / "toolkit", output / "toolkit.digest"
    with FileLock(output / "lock"):
        if not stamp.exists() or stamp.read_text() != digest.hexdigest():
            stamp.unlink(missing_ok=True)
            shutil.rmtree(home, ignore_errors=True)
            _lay_out(home)
            stamp.write_text(digest.hexdigest())

    def before(variable, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    return {
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "ATB_HOME_PATH": str(home / "atb"),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", home / "lib64", home / "atb/lib"),
        "PATH": before("PATH", Path(sys.executable).parent),
        "PYTHONPATH": before("PYTHONPATH", ROOT, home / "python"),
        "MAMBA2_NPU_CACHE": str(output / "cache"),
        "CXX": "g++ -Werror",
        "STANDIN_CANN": os.environ.get("STANDIN_CANN") or _listed_cann(),
        "STANDIN_PYTHON": sys.executable,
        "STANDIN_COMPILER": str(HERE.parent / "emulator/build.py"),
    }
