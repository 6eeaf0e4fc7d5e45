"""The package declares what it imports. Installed outside the checkout, it has its data and runs the demo."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def modules(requirements):
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {"yaml" if name == "pyyaml" else name.replace("-", "_") for name in names}


def imports(paths):
    found = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.add(node.module)
    # Users install the torch_npu that matches their CANN, and only vLLM loads its plugin.
    return {name.partition(".")[0] for name in found} - {*sys.stdlib_module_names, "mamba2_npu", "torch_npu", "vllm"}


def test_the_declared_dependencies_are_those_that_the_source_imports():
    package = ROOT / "mamba2_npu"
    everything = set(package.rglob("*.py"))
    finetuning = {*package.glob("finetune/**/*.py"), package / "cli/finetune.py"}
    serving = {
        *package.glob("serve/**/*.py"),
        package / "cli/serve.py",
        *(package / f"engine/{name}.py" for name in ("answer_form", "grammar")),
    }
    core = modules(PROJECT["dependencies"])
    assert imports(everything - finetuning - serving) - core == modules(EXTRAS["adapters"])
    assert imports(finetuning) - core == modules(EXTRAS["finetune"])
    assert imports(serving) - core == modules(EXTRAS["serve"])
    assert core <= imports(everything)


def test_every_dependency_has_one_floor():
    requirements = {*PROJECT["dependencies"], *(item for extra in EXTRAS.values() for item in extra)}
    assert [requirement for requirement in requirements if ">=" not in requirement] == []
    assert len(modules(requirements)) == len(requirements)


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAMBA2_NPU")}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A new repository of the files that git does not ignore."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *identity, *command, cwd=folder)
    return folder


def install(requirement, folder, **variables):
    """Returns a function that runs the installed command."""
    site = folder / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, requirement, cwd=folder, **variables)
    # Without the site module, so that an editable install of the checkout cannot fill in a missing file.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    return lambda *args: run(sys.executable, "-S", site / "bin" / "mamba2-npu", *args, cwd=folder, PYTHONPATH=path)


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_the_demo(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    (wheel,) = tmp_path.glob("*-cp311-abi3-*.whl")
    command = install(wheel, tmp_path)
    for shipped in (path for folder in ("kernels", "configs") for path in (source / folder).rglob("*.*")):
        assert (tmp_path / "site" / "mamba2_npu" / shipped.relative_to(source)).exists()
    assert "cpu back end: available" in command("info")
    assert "bigram baseline" in command("finetune", "demo", "--max-steps", "20", "--eval-steps", "20")
    assert command("generate", "runs/demo", "--prompt", "The", "--max-new-tokens", "20").strip()


@pytest.mark.slow
def test_from_a_git_url_without_a_compiler_it_installs_on_the_portable_back_end(source, tmp_path):
    command = install(f"git+{source.as_uri()}", tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    assert re.search("cpu back end: unavailable, .*failed to build .*no-such-compiler", command("info"))
    assert len(list((tmp_path / "site").glob("mamba2_npu/compat/entries/*/*.dist-info/METADATA"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("editable", [False, True])
def test_a_failed_build_is_said_once_at_first_use_with_its_cause(source, tmp_path, editable):
    checkout = shutil.copytree(source, tmp_path / "checkout", ignore=shutil.ignore_patterns(".git", "build"))
    (checkout / "kernels/cpu/a.cpp").write_text("#error this compiler is too old")
    if editable:
        (checkout / "mamba2_npu/backends/cpu/_native.abi3.so").write_text("the build of an older version")
    install(f"--editable={checkout}" if editable else checkout, tmp_path)
    use = "import torch, mamba2_npu; block = mamba2_npu.Mamba2Block(32); [block(torch.ones(1, 2, 32)) for _ in 'ab']"
    packages = [entry for entry in sys.path if entry.endswith("site-packages")]
    path = os.pathsep.join([str(checkout if editable else tmp_path / "site"), *packages])
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-S", "-c", use], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(re.findall("using plain torch .*this compiler is too old", done.stderr)) == 1
    assert not list(checkout.glob("mamba2_npu/**/*.so"))
