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


def imports(name):
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (full if (full := f"{source}.{each.name}") in MODULES else source for each in node.names)


def test_there_is_no_import_circle():
    order = list(TopologicalSorter({name: set(imports(name)) - {name} for name in MODULES}).static_order())
    assert order.index("mamba2_npu.nn.block") < order.index("mamba2_npu.engine")
