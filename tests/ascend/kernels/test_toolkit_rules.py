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


def function_heads(code):
    """What stands before the body of each function that `code` defines."""
    code, heads, start, depth = re.sub("#.*", "", code), [], 0, 0
    for mark in re.finditer("[{};]", code):
        head = code[start : mark.start()].strip()
        start = mark.end()
        if depth:
            depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        elif mark[0] == "{" and not re.search(r"\b(namespace|struct|class)\b[^()]*$", head):
            depth = 1
            if "(" in head and not head.startswith(","):  # else a later member in a constructor's list
                heads.append(head)
    return heads


def test_function_heads_are_found_in_classes_but_not_in_bodies():
    code = "namespace n { template <class T> struct S { S() : a{1}, b(2) {} int a{0}; }; void f() { if (g()) {} } }"
    assert function_heads(code) == ["S() : a", "void f()"]


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_every_function_is_marked_for_the_device(source):
    """An unmarked function is the host's, and a kernel cannot call it. For g++ the mark is empty."""
    heads = function_heads(code_of(source))
    assert heads and not [head for head in heads if "__aicore__" not in head]
