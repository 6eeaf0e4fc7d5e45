"""The kernels on each instruction set: this machine's, NEON under qemu, and all of this machine's with sanitizers."""

import os
import platform
import shutil
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.backends.cpu import extension, linear
from tests.closeness import DTYPES, assert_close, assert_identical
from tests.conftest import Target
from tests.cpu.driver import ARM_BUILD, Driver, build
from tests.ops import samples
from tests.ops.decoder import cases
from tests.quantization import encodings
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
    is_integer = "quantized" in metafunc.function.__name__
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


@pytest.mark.parametrize("name", cases.FLOAT)
def test_decoder_ops(name):
    cases.FLOAT[name](NATIVE)


@pytest.mark.parametrize("name", cases.QUANTIZED)
def test_quantized_experts(name):
    cases.QUANTIZED[name](NATIVE)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_linear(bits):
    check_extremes(NATIVE, bits)
    check_linear(NATIVE, bits, torch.float32, 15, 64, 70)
    check_linear(NATIVE, bits, torch.bfloat16, 1, 96, 5, bias=False)
    check_linear(NATIVE, bits, torch.float16, 9, 128, 130)
    check_linear(NATIVE, bits, torch.float32, 71, 64, 101)  # enough rows to widen the weights


@pytest.mark.parametrize("encoding", encodings.ENCODINGS.values(), ids=encodings.ENCODINGS)
def test_quantized_weights_of_publishers(encoding):
    encodings.check_projection(NATIVE, encoding, torch.float32, 15, 160, 70)
    encodings.check_projection(NATIVE, encoding, torch.bfloat16, 1, 96, 5)
    encodings.check_rows(NATIVE, encoding)
    encodings.check_experts(NATIVE, encoding, torch.float32, 3)
    (weight, exact), x = encodings.encoded(encoding, 101, 64), torch.randn(71, 64)
    y = weight.linear(x, None, "cpu")  # enough rows to widen the weights
    assert_close([y], [x.double() @ exact.T], times=2)
    for rows in (1, 2, 7):
        assert_identical(weight.linear(x[:rows], None, "cpu"), y[:rows])


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_of_an_embedding_are_the_dequantised_ones(bits):
    weight, ids = packed(torch.randn(40, 64), bits), torch.tensor([[39, 0, 17], [16, 15, 17]])
    with torch.no_grad():
        assert_identical(weight.embedding(ids), weight.dequantize()[ids])


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_row_depends_on_nothing_else(bits):
    weight, x = packed(torch.randn(40, 64), bits), torch.randn(11, 64)
    x[1, 3], x[2, 40], x[3], x[4, 0] = torch.nan, torch.inf, 0, 1e4
    y = weight.linear(x, None, "cpu")
    assert not y[1:3].isfinite().any() and not y[3].any()
    assert_identical(y[4:], torch.stack([weight.linear(row, None, "cpu") for row in x[4:]]))
    assert_identical(weight.linear(x.repeat(7, 1), None, "cpu")[-8:], y[3:])  # many rows take other tiles
    torch.testing.assert_close(y[4], weight.dequantize() @ x[4], rtol=0, atol=1e4 * 4e-4)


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
