"""Rules of CANN's compiler and build scripts that g++ does not enforce."""

import shutil
from pathlib import Path

import pytest

from tests.ascend.emulator.build import KERNELS
from tests.ascend.kernels import toolkit_rules
from tests.ascend.kernels.toolkit_rules import ParseError, check

SOURCES = [path for path in sorted(KERNELS.glob("*/*.cpp")) if path.parent.name not in ("host", "atb")]

PRELUDE = """#include "kernel_operator.h"
struct Tiling { int64_t size; };
extern "C" __global__ __aicore__ void entry(GM_ADDR x, Tiling t) { KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY); }
"""


def entry(name, parameters, before="", returns="void"):
    body = f"{before} KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);"
    return f'extern "C" __global__ __aicore__ {returns} {name}({parameters}) {{ {body} }}'


# Each is one line, in a namespace of its own, that breaks this rule and no other. `FN` marks a device function.
PLANTED = {
    "unsigned and float": [
        "FN float f(uint32_t n) { return static_cast<float>(n); }",
        "FN float f(bool flag) { return (float)flag; }",
        "FN float f(float x, int64_t n) { return x * (n > 0); }",
        "FN float f(float x) { return x / sizeof(x); }",
        "FN uint16_t f(float x) { return x; }",
        "FN half f(uint8_t n) { return n; }",
        "FN void f(uint32_t& n) { n *= 0.5f; }",
        "FN void f(float& x, uint64_t n) { x += n; }",
        "template <class T> FN float f(T n) { return n; } FN float g() { return f(1) + f(1u); }",
        "template <class T> struct S { T n; FN float f() { return n; } }; FN float g(S<bool> s) { return s.f(); }",
        "struct S { float x; FN S(uint32_t n) : x(n) {} };",
    ],
    "double": ["FN float f(float x) { return x * 0.1; }", "FN void f() { auto x = 1.0L; }"],
    "half arithmetic": [
        "FN bool f(half x) { return x != x; }",
        "FN half f(half x) { return -x; }",
        "template <class T> FN void f(T& x) { x += x; } FN void g(half x) { f(x); }",
    ],
    "bf16 cast": [
        "FN bfloat16_t f(float x) { return static_cast<bfloat16_t>(x); }",
        "FN void f(AscendC::LocalTensor<bfloat16_t> to, float x) { to.SetValue(0, x); }",
    ],
    "address space": ["FN float* f(GM_ADDR x) { return (float*)x; }", "FN void f(float* x) { (__gm__ float*)x; }"],
    "unmarked function": [
        "constexpr int f() { return 1; }",
        "struct S { S() {} };",
        "template <class T> struct S { T f() { return 0; } };",
    ],
    "host library": [
        "FN void f(float* x) { memset(x, 0, 4); }",
        "FN float f(float x) { return __builtin_expf(x); }",
        "FN int f(int x) { return std::move(x); }",
        "FN void f(const std::tuple<int>& x) {}",
    ],
    "lambda": ["FN void f(int n) { auto g = [n]() __aicore__ { return n; }; }"],
    "variadic": ["FN void f(int count, ...) {}"],
    "virtual": ["struct S { FN virtual void f() {} };", "struct S : virtual Tiling {};"],
    "heap": ["FN int* f() { return new int; }", "FN void f(int* x) { delete x; }"],
    "exception": ["FN void f() { throw 1; }", "FN void f() { try {} catch (...) {} }"],
    "type information": ["FN void f(Tiling t) { typeid(t); }", "FN void f(Tiling* t) { dynamic_cast<Tiling*>(t); }"],
    "global variable": [
        "int count;",
        "extern const int count;",
        "FN int f(int n) { static int first = n; return first; }",
        "struct S { static inline int count = 0; };",
        "thread_local constexpr int count = 0;",
    ],
    "recursion": [
        "FN int f(int n) { return n ? f(n - 1) : 0; }",
        "FN void g(); FN void f() { g(); } FN void g(); FN void g() { f(); }",
        "struct S { FN S(); FN void f() { S s; } }; FN S::S() { f(); }",
        "template <class T> FN void f(T s) { s.g(); } struct S { FN void g() { f(*this); } };",
    ],
    "reserved name": [
        "FN void f() { int64_t block_idx = AscendC::GetBlockIdx(); }",
        "FN void f(int64_t block_num) {}",
        "struct S { int64_t block_idx; };",
        "constexpr int block_num = 1;",
        "FN void f() { for (int half = 0; half < 2; ++half) {} }",
    ],
    "call of an entry": ["FN void f(GM_ADDR x) { entry(x, {}); }"],
    "entry signature": [
        entry("returns", "GM_ADDR x, Tiling t", returns="int"),
        entry("mangled", "GM_ADDR x, Tiling t").removeprefix('extern "C"'),
        entry("typed", "__gm__ float* x, Tiling t"),
        entry("scalar", "GM_ADDR x, int64_t n, Tiling t"),
        entry("two_tilings", "Tiling s, Tiling t"),
        entry("no_tiling", "GM_ADDR x"),
        entry("reference", "GM_ADDR x, Tiling& t"),
        entry("constant", "GM_ADDR x, const Tiling t"),
        entry("scoped", "GM_ADDR x, ::Tiling t"),
        "using T = Tiling; " + entry("alias", "GM_ADDR x, T t"),
        "struct T { int32_t n; }; " + entry("narrow", "GM_ADDR x, T t"),
        "struct T : Tiling {}; " + entry("derived", "GM_ADDR x, T t"),
        "struct T { int64_t n = 0; }; " + entry("initialised", "GM_ADDR x, T t"),
        "struct S { FN void f() {} }; struct T { S s; }; " + entry("method", "GM_ADDR x, T t"),
    ],
    "task type": [
        entry("late", "GM_ADDR x, Tiling t", before="int n;"),
        'extern "C" __global__ __aicore__ void absent(GM_ADDR x, Tiling t) {}',
    ],
}
ALLOWED = [
    "FN float f(uint32_t n, bool flag) { return static_cast<int64_t>(n) * (flag ? 1.0f : 0.0f); }",
    "FN float f(half x) { half y; y = x; return static_cast<float>(y) * 2; }",
    "FN void f(AscendC::LocalTensor<bfloat16_t> x) { x.SetValue(0, x.GetValue(1)); }",
    "FN __gm__ float* f(GM_ADDR x) { return x == nullptr ? nullptr : reinterpret_cast<__gm__ float*>(x); }",
    "FN int f() { return 0; } template <class... T> FN int f(int n, T... rest) { return n + f(rest...); } "
    "FN int g() { return f(1, 2, 3); }",
    "FN int64_t f(int64_t block_index, int64_t sub_block_idx) { return block_index + sub_block_idx; }",
    "constexpr int kSize = 1; struct S { static constexpr float kOne = 1.0f; S() = default; };",
    "struct T { Tiling inner; float scale; }; " + entry("nested", "GM_ADDR x, GM_ADDR y, T t"),
]
CASES = [(code, {rule}) for rule in PLANTED for code in PLANTED[rule]] + [(code, set()) for code in ALLOWED]


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_kernels_keep_the_rules(source):
    report = check(source)
    assert report.entries and not report.violations


@pytest.fixture(scope="module")
def broken_rules(tmp_path_factory):
    """The rules that each case breaks. One file holds them all, so that clang runs once."""
    head = ["#include <typeinfo>", "#define FN __aicore__ inline", *PRELUDE.splitlines()]
    source = tmp_path_factory.mktemp("rules") / "planted.cpp"
    source.write_text("\n".join([*head, *(f"namespace case{n} {{ {code} }}" for n, (code, _) in enumerate(CASES))]))
    found = check(source).violations
    return {code: {v.rule for v in found if v.line == n} for n, (code, _) in enumerate(CASES, len(head) + 1)}


@pytest.mark.parametrize(("code", "rules"), CASES, ids=[min(rules, default="allowed") for _, rules in CASES])
def test_planted_code_breaks_just_its_rule(broken_rules, code, rules):
    assert broken_rules[code] == rules


def test_every_rule_is_planted():
    assert {*PLANTED, "system header"} == toolkit_rules.RULE_NAMES


@pytest.mark.parametrize("header", ["cerrno", "cstring"], ids=["new", "included by the emulator"])
def test_a_system_header_is_found(tmp_path, header):
    (tmp_path / "kernel.cpp").write_text(f'{PRELUDE}#include "helper.h"\n')
    (tmp_path / "helper.h").write_text(f"#include <{header}>\n")
    assert check(tmp_path / "kernel.cpp").violations == [("system header", str(tmp_path / "helper.h"), 0)]


def test_a_cast_in_a_shared_header_is_found_through_a_real_kernel(tmp_path):
    shutil.copytree(KERNELS / "common", tmp_path / "common")
    source = shutil.copy(KERNELS / "gated_norm" / "gated_norm.cpp", tmp_path)
    header = tmp_path / "common" / "transfer.h"
    header.write_text(header.read_text() + "__aicore__ inline float bytes() { return sizeof(half); }\n")
    found = {(v.rule, Path(v.file).name) for v in check(source, tmp_path).violations}
    assert found == {("unsigned and float", "transfer.h")}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("__aicore__ void f() { missing(); }", "undeclared identifier"),
        ('#include "missing.h"', "file not found"),
        ("__aicore__ void f(double x) {}", "poisoned"),
        ("__aicore__ float* f(GM_ADDR x) { return reinterpret_cast<float*>(x); }", "is not allowed"),
        ("__aicore__ float f(bfloat16_t x) { return static_cast<float>(x); }", "cannot convert"),
    ],
    ids=["name", "header", "double", "address space", "bf16 cast"],
)
def test_a_parse_error_fails(tmp_path, code, message):
    (tmp_path / "kernel.cpp").write_text(PRELUDE + code)
    with pytest.raises(ParseError, match=message):
        check(tmp_path / "kernel.cpp")


def test_a_matcher_that_clang_does_not_know_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(toolkit_rules.RULES, "typo", [("expr", "noSuchMatcher()")])
    (tmp_path / "kernel.cpp").write_text(PRELUDE)
    with pytest.raises(ParseError, match="noSuchMatcher"):
        check(tmp_path / "kernel.cpp")
