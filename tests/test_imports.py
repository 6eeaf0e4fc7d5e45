"""The package's modules import one another in one direction only."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mamba2_npu").rglob("*.py")
}
# From the bottom up. A part of the package may import only those on earlier lines.
LAYERS = [
    {"utils", "upstream", "families"},
    {"backends", "state"},
    {"ops", "profiling"},
    {"quantization"},
    {"nn"},
    {"decoder", "layers", "vllm"},
    {"hf"},
    {"chat"},
    {"engine"},
    {"compat", "finetune", "serve"},
    {"cli"},
    {"__main__", "mamba2_npu"},
]
# transformers has no class for a state-spaces checkpoint with attention layers, so the loader borrows the drop-in's.
AGAINST_THE_LAYERS = {("mamba2_npu.hf.loading", "mamba2_npu.compat.model")}
NATIVE_BACKENDS = ("mamba2_npu.backends.cpu", "mamba2_npu.backends.ascend")


def imports(name):
    """The package's modules that this one imports, inside functions too."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            if source in MODULES:
                yield from (full if (full := f"{source}.{each.name}") in MODULES else source for each in node.names)


def part(name):
    return name.removeprefix("mamba2_npu.").partition(".")[0]


# The entries are not part of the package: another process imports them in place of mamba_ssm and causal_conv1d.
IMPORTS = {(name, other) for name in MODULES if ".entries." not in name for other in imports(name)}


def test_no_import_goes_against_the_layers():
    height = {each: index for index, layer in enumerate(LAYERS) for each in layer}
    assert set(map(part, MODULES)) == height.keys()
    across = [(name, other) for name, other in IMPORTS if part(name) != part(other)]
    assert {(name, other) for name, other in across if height[part(name)] <= height[part(other)]} == AGAINST_THE_LAYERS


def test_only_the_back_ends_import_a_native_one():
    assert not {
        (name, other) for name, other in IMPORTS if other.startswith(NATIVE_BACKENDS) and part(name) != "backends"
    }


def test_there_is_no_import_circle():
    order = list(TopologicalSorter({name: set(imports(name)) - {name} for name in MODULES}).static_order())
    assert order.index("mamba2_npu.nn.block") < order.index("mamba2_npu.engine")
