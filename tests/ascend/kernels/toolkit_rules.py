"""What CANN's compiler and build scripts refuse, as clang-query matchers. docs/dev/ascend-kernels.md gives the sources.

The matchers see template instantiations and implicit conversions. Regular expressions only read clang's output.
"""

import graphlib
import platform
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.ascend.emulator.build import HERE as EMULATOR
from tests.ascend.emulator.build import KERNELS

FLAGS = [
    *["-std=c++17", "-w", "-fno-color-diagnostics", "-H", "-fshow-skipped-includes"],
    *["-isystem", EMULATOR / "include", "-include", Path(__file__).with_name("device_marks.h")],
    *(["-mavx512fp16"] if platform.machine() == "x86_64" else []),  # clang 14 has no _Float16 without it
]


def _spelled(*names):
    return "anyOf({})".format(", ".join(f'asString("{const}{name}")' for name in names for const in ("", "const ")))


def _plain_struct(depth):
    """A type that can be pasted into host code: a struct named without a scope, of int64_t, float and such structs."""
    member = _spelled("int64_t", "float")
    if depth:
        member = f"anyOf({member}, {_plain_struct(depth - 1)})"
    struct = f"""cxxRecordDecl(isStruct(), unless(isDerivedFrom(namedDecl())), unless(isTemplateInstantiation()),
        unless(has(decl(unless(isImplicit()), unless(fieldDecl(
            hasType(qualType({member})), unless(hasInClassInitializer(expr()))))))))"""
    # In clang-query, `unless` of a type always holds if qualType does not wrap it.
    return f"""qualType(unless(isConstQualified()), unless(qualType(typedefType())),
        unless(qualType(elaboratedType(hasQualifier(nestedNameSpecifier())))),
        unless(qualType(elaboratedType(namesType(typedefType())))),
        hasDeclaration({struct}))"""


OURS = "unless(isExpansionInSystemHeader())"
ENTRY = 'functionDecl(hasAttr("attr::Used"))'
FLOAT = "hasType(hasCanonicalType(realFloatingPointType()))"
UNSIGNED = "hasType(isUnsignedInteger())"  # bool too
HALF = f"hasType(hasCanonicalType(qualType({_spelled('_Float16', '__fp16')})))"
HALF_OPERAND = f"expr(anyOf({HALF}, ignoringParenImpCasts({HALF})))"
OF_ENTRY = f"hasDeclContext({ENTRY})"
# No matcher counts from the end.
LAST = "anyOf({})".format(
    ", ".join(f"allOf(isAtPosition({n}), hasDeclContext(functionDecl(parameterCountIs({n + 1}))))" for n in range(32))
)

# Each rule's forbidden nodes, as (kind of node, conditions).
RULES = {
    "unsigned and float": [
        ("castExpr", f"{FLOAT}, hasSourceExpression(anyOf({UNSIGNED}, ignoringParenImpCasts({UNSIGNED})))"),
        ("castExpr", f"{UNSIGNED}, hasSourceExpression({FLOAT})"),
        # In `count *= 0.5f` the conversions have no node.
        ("binaryOperator", f"isAssignmentOperator(), hasLHS({UNSIGNED}), hasRHS({FLOAT})"),
    ],
    "double": [
        ("expr", f"{FLOAT}, unless({HALF}), unless(hasType(hasCanonicalType(qualType({_spelled('float')}))))"),
    ],
    "half arithmetic": [
        ("binaryOperator", f'unless(hasAnyOperatorName("=", ",")), hasEitherOperand({HALF_OPERAND})'),
        ("unaryOperator", f'unless(hasOperatorName("&")), hasUnaryOperand({HALF_OPERAND})'),
    ],
    "bf16 cast": [
        (
            "cxxConstructExpr",
            f'hasDeclaration(cxxConstructorDecl(ofClass(hasName("::bfloat16_t")), hasParameter(0, {FLOAT})))',
        ),
    ],
    "address space": [("castExpr", 'hasCastKind("CK_AddressSpaceConversion")')],
    "unmarked function": [
        ("functionDecl", 'unless(anyOf(hasAttr("attr::Annotate"), isImplicit(), isDefaulted(), isDeleted()))'),
    ],
    "host library": [
        (
            "declRefExpr",
            """to(decl(unless(isExpansionInFileMatching("emulator/include/|device_marks.h")),
                anyOf(isExpansionInSystemHeader(), functionDecl(isImplicit(), unless(cxxMethodDecl())))))""",
        ),
        ("typeLoc", "loc(qualType(hasDeclaration(recordDecl(isInStdNamespace()))))"),
        ("typeLoc", 'loc(elaboratedType(hasQualifier(specifiesNamespace(hasName("::std")))))'),
        ("declRefExpr", "to(decl(isInStdNamespace()))"),
    ],
    "lambda": [("lambdaExpr", "anything()")],
    "variadic": [("functionDecl", "isVariadic()")],
    "virtual": [
        ("cxxMethodDecl", "isVirtual()"),
        ("cxxRecordDecl", "hasDirectBase(cxxBaseSpecifier(isVirtual()))"),
    ],
    "heap": [("cxxNewExpr", "anything()"), ("cxxDeleteExpr", "anything()")],
    "exception": [("cxxThrowExpr", "anything()"), ("cxxTryStmt", "anything()")],
    "type information": [
        ("expr", 'hasType(cxxRecordDecl(hasName("::std::type_info")))'),
        ("cxxDynamicCastExpr", "anything()"),
    ],
    "global variable": [("varDecl", "hasGlobalStorage(), anyOf(unless(isConstexpr()), hasThreadStorageDuration())")],
    "reserved name": [("namedDecl", 'hasAnyName("block_idx", "block_num", "half")')],
    "call of an entry": [("declRefExpr", f"to({ENTRY})")],
    "entry signature": [
        (
            "functionDecl",
            f"""{ENTRY}, anyOf(unless(returns(voidType())), unless(isExternC()), parameterCountIs(0),
                unless(hasAttr("attr::Annotate")))""",
        ),
        ("parmVarDecl", f'{OF_ENTRY}, unless({LAST}), unless(hasType(asString("GlobalByte *")))'),
        ("parmVarDecl", f"{OF_ENTRY}, {LAST}, unless(hasType({_plain_struct(3)}))"),
    ],
    "task type": [
        (
            "functionDecl",
            # `has` binds the first child that fits.
            f"""{ENTRY}, unless(hasBody(compoundStmt(has(stmt().bind("_first")),
                has(declStmt(equalsBoundNode("_first"), has(varDecl(hasName("declared_task_type"))))))))""",
        ),
    ],
}
# These two need more than one node: the tree of includes, and the call graph.
RULE_NAMES = {*RULES, "system header", "recursion"}

CALLS = f"""functionDecl({OURS}, forEachDescendant(expr(anyOf(
    callExpr(callee(functionDecl({OURS}).bind("_callee"))),
    cxxConstructExpr(hasDeclaration(functionDecl({OURS}).bind("_callee"))))))).bind("_caller")"""


class Violation(NamedTuple):
    rule: str
    file: str
    line: int  # 0 for an include


class Report(NamedTuple):
    violations: list[Violation]
    entries: int


class ParseError(Exception):
    """Clang refused the file or a matcher, so the rules were not checked."""


def _query(source, root, commands):
    if not shutil.which("clang-query"):
        raise FileNotFoundError("these tests need clang-query; on Debian, install clang-tools")
    commands = ["set bind-root false", *commands]
    options = [f"-c={' '.join(command.split())}" for command in commands]
    done = subprocess.run(["clang-query", *options, source, "--", *FLAGS, f"-I{root}"], text=True, capture_output=True)
    # After a syntax error, clang-query searches what it could parse and exits with 0.
    errors = [line for line in done.stderr.splitlines() if "error: " in line]
    answered = len(re.findall(r"^\d+ match(?:es)?\.$", done.stdout, re.MULTILINE))
    if done.returncode or errors or answered != sum(command.startswith("match") for command in commands):
        raise ParseError("\n".join(errors) or f"clang-query stopped after {answered} matchers:\n{done.stdout[-2000:]}")
    return done.stdout, done.stderr


def _system_includes(source, root, listing):
    """Clang lists each include after as many dots as it is deep."""
    chain = [source]
    for dots, name in re.findall(r"^(\.+) (.+)$", listing, re.MULTILINE):
        if len(dots) > len(chain):  # from device_marks.h, which is not listed itself
            continue
        chain[len(dots) :] = [Path(name).resolve()]
        ours = [path.is_relative_to(root) or path.is_relative_to(source.parent) for path in chain]
        if all(ours[:-1]) and not ours[-1] and chain[-1].name != "kernel_operator.h":
            yield Violation("system header", str(chain[-2]), 0)


def _recursion(dump):
    """Functions are told apart by their nodes' addresses, so that overloads and instantiations differ."""
    pattern = (
        r'^(.+):(\d+):\d+: note: "_(caller|callee|declaration)" binds here\n(?s:.*?)'
        r'^Binding for "_\3":\n\w+ (0x\w+) (?:parent \w+ )?(?:prev (0x\w+) )?'
    )
    nodes = defaultdict(list)
    earlier, places = {}, {}
    for file, line, role, address, previous in re.findall(pattern, dump, re.MULTILINE):
        nodes[role].append(address)
        places[address] = file, int(line)
        if previous:
            earlier[address] = previous

    def first_declaration(address):
        return first_declaration(earlier[address]) if address in earlier else address

    calls = defaultdict(set)
    for caller, callee in zip(nodes["caller"], nodes["callee"], strict=True):
        calls[first_declaration(caller)].add(first_declaration(callee))
    while True:
        try:
            graphlib.TopologicalSorter(calls).prepare()
            return
        except graphlib.CycleError as error:
            for function in error.args[1][1:]:
                yield Violation("recursion", *places[function])
                del calls[function]


def check(source, root=KERNELS):
    """The violations in `source` and the headers that it includes, and its number of entries."""
    source = Path(source).resolve()
    commands = [
        *(f'match {node}({OURS}, {test}).bind("{rule}")' for rule in RULES for node, test in RULES[rule]),
        f'match functionDecl({OURS}, {ENTRY}).bind("_entry")',
        "enable output dump",
        f"match {CALLS}",
        f'match functionDecl({OURS}).bind("_declaration")',
    ]
    output, includes = _query(source, root, commands)
    bound = re.findall(r'^(.+):(\d+):\d+: note: "(.+)" binds here$', output, re.MULTILINE)
    violations = {Violation(rule, file, int(line)) for file, line, rule in bound if rule in RULES}
    violations.update(_system_includes(source, root, includes), _recursion(output))
    return Report(sorted(violations), sum(name == "_entry" for *_, name in bound))
