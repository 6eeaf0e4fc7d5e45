"""What the vLLM plugin does without vLLM. `make test-vllm` has the rest."""

import subprocess
import sys

import pytest

from mamba2_npu.vllm.support import unsupported_release


@pytest.mark.parametrize("version", ["0.36.0", "0.36.2+cpu", "0.35.0+empty", "0.35.1.dev0+g12ab", "0.30.0", "0.23.0"])
def test_a_release_that_was_read_is_taken(version):
    assert unsupported_release(version) is None


@pytest.mark.parametrize("version", ["0.37.0", "0.31.0", "0.3.0", "1.36.0", "0.36.1.dev212+g12ab", "dev"])
def test_any_other_is_named(version):
    assert unsupported_release(version).endswith(f"and this is {version}")


@pytest.mark.slow
def test_importing_the_plugin_loads_neither_transformers_nor_the_engine():
    code = "import sys, mamba2_npu.vllm.mixing; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "mamba2_npu.vllm" in loaded and not {"transformers", "vllm", "mamba2_npu.engine"} & set(loaded)
