"""How the two packages are provided, and what they leave alone."""

import importlib
import os
import subprocess
import sys
from importlib.metadata import distributions, version
from pathlib import Path

import pytest
import torch

import mamba2_npu
from mamba2_npu.compat.names import IMPLEMENTED, UNIMPLEMENTED

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_name_imports(upstream):
    for module, names in IMPLEMENTED.items():
        namespace = {}
        exec(f"from {module} import *", namespace)
        assert all(callable(namespace[name]) for name in names if not name.startswith("_"))
    assert importlib.util.find_spec("mamba_ssm.modules.mamba2") is not None
    assert upstream("Mamba2") is importlib.import_module("mamba_ssm").modules.mamba2.Mamba2
    with pytest.raises(ImportError, match="Mamba4"):
        exec("from mamba_ssm import Mamba4")


def test_what_projects_import_without_using_raises_when_used(upstream):
    for module, names in UNIMPLEMENTED.items():
        for name in names.split():
            with pytest.raises(NotImplementedError, match=f"does not implement {name}: "):
                getattr(importlib.import_module(module), name)(8)


@pytest.mark.parametrize(
    "line",
    [
        "from causal_conv1d.cpp_functions import causal_conv1d_fwd_function",
        "from mamba_ssm.distributed.tensor_parallel import ParallelEmbeddings",
        "from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_fwd",
        "from mamba_ssm.ops.cute.mamba3.mamba3_step_fn import mamba3_step_fn",
    ],
)
def test_the_rest_fails_at_import_so_that_a_fallback_runs(upstream, line):
    with pytest.raises(ImportError):
        exec(line)


def test_the_packages_have_metadata_while_they_are_provided(upstream):
    assert version("mamba-ssm") == upstream("__version__") == "2.3.2+mamba2npu"
    assert version("causal_conv1d") == upstream("causal_conv1d.__version__") == "1.6.1+mamba2npu"
    mamba2_npu.compat.uninstall()
    assert not [each for each in distributions(name="mamba_ssm") if "mamba2npu" in each.version]


def test_an_installed_package_is_hidden_only_on_request(tmp_path, monkeypatch, upstream):
    mamba2_npu.compat.uninstall()
    (tmp_path / "mamba_ssm.py").write_text("Mamba2 = 'theirs'")
    monkeypatch.syspath_prepend(tmp_path)
    for _ in ("before it is imported", "and after"):
        with pytest.warns(UserWarning, match="mamba_ssm is installed.*force=True"):
            assert "mamba_ssm" not in mamba2_npu.compat.install()
        assert upstream("Mamba2") == "theirs"
    assert mamba2_npu.compat.install(force=True) == ["mamba_ssm", "causal_conv1d"]
    assert issubclass(upstream("Mamba2"), mamba2_npu.Mamba2Block)
    mamba2_npu.compat.uninstall()
    assert "mamba_ssm" not in sys.modules and not any("for_mamba_ssm" in folder for folder in sys.path)


SCRIPT = """
import multiprocessing, subprocess, sys
import neighbour
from mamba_ssm import Mamba2, MambaLMHeadModel
from mamba_ssm.utils.generation import InferenceParams

def work():
    print(Mamba2(8, headdim=4).nheads, "transformers" in sys.modules, flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], flush=True)
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", "import causal_conv1d.causal_conv1d_varlen as m; print(m.__name__)"])
"""


@pytest.mark.slow
def test_a_script_and_its_child_processes_run_unedited(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "neighbour.py").touch()
    (tmp_path / "project" / "script.py").write_text(SCRIPT)
    output = python("-m", "mamba2_npu.compat", "--force", "project/script.py", "--force", "-m", "x", cwd=tmp_path)
    assert output.splitlines() == ["['--force', '-m', 'x']", "4 False", "causal_conv1d.causal_conv1d_varlen"]


STOCK_MODELS = """
import sys, torch, transformers, mamba2_npu
mamba2_npu.compat.install(force=True)
for name in sys.argv[1:]:
    model, ids, logits, text = torch.load(name, weights_only=False)
    torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.generate(ids, max_new_tokens=3), text)
    print(name)
"""


@pytest.mark.slow
def test_transformers_models_give_the_same_results(tmp_path):
    """In a new process, because transformers looks for the packages when it first imports a model."""
    import transformers

    from tests.hf.tiny import scramble, tiny_hybrid

    mamba1 = transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)
    models = {family: tiny_hybrid(family) for family in ("mamba2", "bamba", "nemotron_h")}
    models["mamba1"], ids = scramble(transformers.MambaForCausalLM(mamba1)), torch.randint(1, 64, (2, 9))
    for name, model in models.items():
        torch.save(
            (model.eval(), ids, model(ids).logits.detach(), model.generate(ids, max_new_tokens=3)), tmp_path / name
        )
    assert python("-c", STOCK_MODELS, *models, cwd=tmp_path).split() == list(models)
