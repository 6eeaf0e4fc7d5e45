"""`make test-ascend` names the tools that it lacks before it starts."""

import shutil
import subprocess
from pathlib import Path


def test_each_missing_tool_is_named(tmp_path):
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    for tool in ("g++", "make", "nm"):
        (tmp_path / tool).touch(0o755)
    script = Path(__file__).parent / "ascend/run"
    done = subprocess.run([script], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "These tests need tools that are not on the PATH:",
        "  aarch64-linux-gnu-g++ (on Debian, install g++-aarch64-linux-gnu)",
        "  clang-query (on Debian, install clang-tools)",
    ]
