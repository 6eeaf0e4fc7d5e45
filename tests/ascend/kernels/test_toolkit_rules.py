"""Rules of CANN's compiler and build scripts that g++ does not enforce."""

import re

import pytest

from tests.ascend.emulator.build import KERNELS

SOURCES = [path for path in sorted(KERNELS.glob("*/*.cpp")) if path.parent.name not in ("host", "atb")]


def code_of(source):
    paths = [*sorted((KERNELS / "common").glob("*.h")), *sorted(source.parent.glob("*.h")), source]
    return re.sub("//.*", "", "".join(path.read_text() for path in paths))


def assert_plain_data(name, code):
    body = re.search(rf"^struct {name} {{(.*?)}};", code, re.MULTILINE | re.DOTALL)
    assert body and "(" not in body[1], f"{name} must be an unqualified struct without functions"
    for member_type in set(re.findall(r"(\S+) [^;]+;", body[1])) - {"int64_t", "float"}:
        assert_plain_data(member_type, code)


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_entries_suit_the_generated_host_stub(source):
    """The build parses each signature as text, and pastes the tiling's structs into host code."""
    code = code_of(source)
    entries = re.findall(r"__global__ __aicore__ void \w+\(([^)]*)\) {\s*(\w+)", code)
    assert entries
    for parameters, first_statement in entries:
        *tensors, tiling = (parameter.split()[0] for parameter in parameters.split(","))
        assert set(tensors) == {"GM_ADDR"} and first_statement == "KERNEL_TASK_TYPE_DEFAULT"
        assert_plain_data(tiling, code)


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_device_code_has_no_library_lambda_or_virtual_call(source):
    assert not re.findall(r"std::|#include <|\[[&=]?\]\s*\(|\bvirtual\b|\bnew\b|\bthrow\b", code_of(source))
