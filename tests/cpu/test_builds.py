"""The kernels on each instruction set: this machine's, NEON under qemu, and all of this machine's with sanitizers."""

import os
import platform
import shutil
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from mamba2_npu.native_decode import NativeDecode

from mamba2_npu import ops, quantize
from mamba2_npu.backends.cpu import extension, linear, pointwise
from mamba2_npu.nn.layers import RMSNorm
from mamba2_npu.nn.pool import StatePool
from tests.block.blocks import make_block, make_state
from tests.closeness import DTYPES, assert_identical
from tests.conftest import Target
from tests.cpu.driver import ARM_BUILD, Driver, build
from tests.ops import samples
from tests.quantization.kernels import check_extremes, check_linear, packed

NATIVE = Target("cpu", "cpu")
HERE = extension.native.INSTRUCTION_SETS
EMULATE_VNNI = ["-DMAMBA2_EMULATED_VNNI"] if "avx512" in HERE and "avx512_vnni" not in HERE else []
BUILDS = {
    # Here the baseline gets AVX-512's lanes and register tiles, which thus are tested on every machine.
    "sanitized": (
        "g++",
        [
            "-fsanitize=address,undefined",
            "-fno-sanitize-recover=all",
            "-DMAMBA2_WIDE_BASELINE",
            "-Wno-psabi",
            *EMULATE_VNNI,
        ],
    ),
    "qemu": ARM_BUILD,
}
VARIANTS = [*(f"extension:{name}" for name in HERE), *(f"sanitized:{name}" for name in HERE)]
if platform.machine() == "x86_64":
    VARIANTS += ["qemu:neon", "qemu:neon_dotprod"]
if EMULATE_VNNI:
    VARIANTS.append("sanitized:avx512_vnni")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return cache(lambda kind: build(tmp_path_factory.mktemp("driver") / kind, *BUILDS[kind]))


@pytest.fixture(scope="module", autouse=True)
def variant(request, program):
    kind, instruction_set = request.param.split(":")
    processor = "cortex-a53" if instruction_set == "neon" else "neoverse-n1"  # the first has no dot product
    emulator = ["qemu-aarch64", "-cpu", processor] if kind == "qemu" else []
    if emulator and not os.environ.get("CI") and not all(map(shutil.which, [emulator[0], BUILDS[kind][0]])):
        pytest.skip("NEON needs qemu-user and an aarch64 cross compiler, which .ci/run installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "instruction_set", instruction_set)
        patch.setattr(torch, "get_num_threads", lambda: 3)  # uneven shares
        patch.setattr(linear, "torch_is_candidate", lambda *args, **kwargs: False)
        if kind == "extension":
            yield
            return
        with Driver(*emulator, program(kind), instruction_set) as driver:
            patch.setattr(extension, "native", driver)
            yield
        assert driver.returncode == 0  # leaks are reported at exit


def pytest_generate_tests(metafunc):
    """The sets with dot products share their float kernels with those that they extend."""
    is_integer = "quantized" in metafunc.function.__name__ or "decode" in metafunc.function.__name__
    names = [name for name in VARIANTS if is_integer or not name.endswith(("vnni", "dotprod"))]
    cases = [pytest.param(name, marks=() if "extension" in name else pytest.mark.slow) for name in names]
    metafunc.parametrize("variant", cases, indirect=True, scope="module")


@pytest.mark.parametrize("name", samples.VARIED)
def test_samples(name):
    sample = samples.VARIED[name]()
    for dtype, layout in zip(DTYPES, ["sliced", "contiguous", "reversed"], strict=True):
        sample.check(NATIVE, dtype, layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_step(dtype):
    samples.check_step(NATIVE, dtype, slots=[3, -1, 1], skip="channel")
    samples.check_step(NATIVE, dtype, headdim=33, d_state=128, taps=5)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_linear(bits):
    check_extremes(NATIVE, bits)
    check_linear(NATIVE, bits, torch.float32, 15, 64, 70)
    check_linear(NATIVE, bits, torch.bfloat16, 1, 96, 5, bias=False)
    check_linear(NATIVE, bits, torch.float16, 9, 128, 130)
    check_linear(NATIVE, bits, torch.float32, 71, 64, 101)  # enough rows to widen the weights


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_of_an_embedding_are_the_dequantised_ones(bits):
    weight, ids = packed(torch.randn(40, 64), bits), torch.tensor([[39, 0, 17], [16, 15, 17]])
    with torch.no_grad():
        assert_identical(weight.embedding(ids), weight.dequantize()[ids])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_ops_are_those_of_torch(dtype):
    aten, wide = torch.ops.aten, torch.randn(2, 531, 3).to(dtype).mT
    deep, column = torch.randn(2, 3, 2, 5).to(dtype), torch.rand(2, 3, 1) + 0.5
    cases = [
        *((op, (wide, other)) for op in (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor) for other in (column, 0.5)),
        *((op, (deep.transpose(1, 2),)) for op in (aten.neg.default, aten.silu.default, aten.relu.default)),
        (aten.rsqrt.default, (column.to(dtype),)),
        (aten.pow.Tensor_Scalar, (wide[0, 0], 2)),
        (aten.mean.dim, (wide, [-1], True)),
        (aten.cat.default, ([deep[..., 3:], deep[..., :3]], -1)),
    ]
    for op, args in cases:
        y = torch.empty_like(expected := op(*args), memory_format=torch.contiguous_format)
        for name, arguments in pointwise.kernel_calls(op, y, args, {}):
            extension.run(name, arguments[:-1], arguments[-1:])
        torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_for_one_token(dtype):
    lengths, (query, key, value) = [0, 127, 300], (torch.randn(3, heads, 21).to(dtype) for heads in (6, 2, 2))
    held = [torch.randn(2, 2, length + 2, 21).to(dtype) for length in lengths]
    for each, length in zip(held, lengths, strict=True):
        each[:, :, length:] = torch.nan

    def attend(rows):
        y, pasts = torch.empty_like(query[rows]), torch.tensor(lengths[rows], dtype=torch.int32)
        extension.run("attend", (query[rows], key[rows], value[rows], pasts, 0.7, *held[rows]), (y,))
        return y

    y = attend(slice(3))
    assert_identical(y[2:], attend(slice(2, 3)))
    for row, length in enumerate(lengths):
        assert_identical(held[row][:, :, length], torch.stack([key[row], value[row]]))
        keys, values = held[row][:, :, : length + 1].double()
        expected = F.scaled_dot_product_attention(query[row].view(2, 3, 21).double(), keys, values, scale=0.7)
        torch.testing.assert_close(y[row], expected.view(6, 21).to(dtype))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_row_depends_on_nothing_else(bits):
    weight, x = packed(torch.randn(40, 64), bits), torch.randn(11, 64)
    x[1, 3], x[2, 40], x[3], x[4, 0] = torch.nan, torch.inf, 0, 1e4
    y = weight.linear(x, None, "cpu")
    assert not y[1:3].isfinite().any() and not y[3].any()
    assert_identical(y[4:], torch.stack([weight.linear(row, None, "cpu") for row in x[4:]]))
    assert_identical(weight.linear(x.repeat(7, 1), None, "cpu")[-8:], y[3:])  # many rows take other tiles
    torch.testing.assert_close(y[4], weight.dequantize() @ x[4], rtol=0, atol=1e4 * 4e-4)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [*((dtype, None) for dtype in DTYPES), (torch.float32, "int4"), (torch.bfloat16, "int8")],
    ids=str,
)
def test_native_decode_is_the_modules_bit_for_bit(dtype, kind):
    width = 32 if kind else 24
    options = dict(dtype=dtype, d_state=259, ngroups=2, bias=True, dt_limit=(0.05, 0.2))
    blocks = [make_block(NATIVE, width, norm_before_gate=gate_last, **options) for gate_last in (False, True)]
    blocks = [quantize(block, kind) if kind else block for block in blocks]
    layers = [(RMSNorm(width, 0.1, dtype=dtype), block) for block in blocks]
    states = [make_state(block, 4).detach() for block in blocks]
    twins, x, slots = [state.clone() for state in states], torch.randn(3, width).to(dtype), torch.tensor([3, -1, 0])
    fused = NativeDecode.of(x, layers, type(blocks[0]), layers[0][0], residual_in_fp32=True)(x, StatePool(twins), slots)
    for (norm, block), state in zip(layers, states, strict=True):
        x = x.float() + block.step(norm(x.to(dtype)), state, slots)
    assert_identical([fused, twins], [layers[0][0](x).to(dtype), states])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_conversions_are_those_of_torch(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every = every[(every.float().abs() > 1e-30) | ~every.isfinite()].view(1, 1, -1)  # fp32 denormals are flushed
    gains = torch.tensor([1, 0.3, 1.5])[torch.arange(every.numel()) % 3]  # 1.5 makes ties
    y, _ = ops.causal_conv(every, gains[:, None], silu=False, backend="cpu")
    torch.testing.assert_close(y, (every.float() * gains).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_silu_and_softplus_are_accurate_over_their_range():
    x = torch.linspace(-80, 100, 20001)
    silu = ops.gated_norm(torch.ones_like(x), x, backend="cpu")
    softplus = ops.chunk_cumsum(-torch.ones(1), x.view(1, 1, -1, 1), torch.zeros(1), backend="cpu")[0]
    torch.testing.assert_close(silu, F.silu(x.double()).float(), rtol=4e-7, atol=0)
    torch.testing.assert_close(softplus.flatten(), F.softplus(x.double()).float(), rtol=5e-7, atol=0)
