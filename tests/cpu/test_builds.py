"""The kernels on each instruction set: this machine's, NEON under qemu, and all of this machine's with sanitizers."""

import os
import platform
import shutil
import subprocess
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.backends.cpu import extension, linear
from tests.closeness import DTYPES, assert_close, assert_identical
from tests.conftest import Target
from tests.cpu.driver import ARM_BUILD, ARM_PROCESSORS, Driver, build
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
    VARIANTS += [f"qemu:{name}" for name in ARM_PROCESSORS]
if EMULATE_VNNI:
    VARIANTS.append("sanitized:avx512_vnni")
EXTENDED = {"avx512_vnni": "avx512", "neon_dotprod": "neon", "neon_i8mm": "neon"}  # by dot product instructions


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return cache(lambda kind: build(tmp_path_factory.mktemp("driver") / kind, *BUILDS[kind]))


@pytest.fixture(scope="module", autouse=True)
def variant(request, program):
    kind, instruction_set = request.param.split(":")
    emulator = ["qemu-aarch64", "-cpu", ARM_PROCESSORS[instruction_set]] if kind == "qemu" else []
    if emulator and not os.environ.get("CI") and not all(map(shutil.which, [emulator[0], BUILDS[kind][0]])):
        pytest.skip("NEON needs qemu-user and an aarch64 cross compiler, which .ci/run installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "instruction_set", instruction_set)
        patch.setattr(torch, "get_num_threads", lambda: 3)  # uneven shares
        patch.setattr(linear, "torch_is_candidate", lambda *args, **kwargs: False)
        if kind == "extension":
            yield None
            return
        with Driver(*emulator, program(kind), instruction_set) as driver:
            patch.setattr(extension, "native", driver)
            yield driver.args[:-1]  # the command, without its instruction set
        assert driver.returncode == 0  # leaks are reported at exit


def pytest_generate_tests(metafunc):
    """The sets with dot products share their float kernels with those that they extend."""
    test = metafunc.function.__name__
    names = [name for name in VARIANTS if "quantized" in test or not name.endswith(tuple(EXTENDED))]
    if "dot_products" in test:
        names = [name for name in VARIANTS if name.endswith(tuple(EXTENDED))]
    if "on_arm" in test:
        names = [name for name in VARIANTS if name.startswith("qemu")]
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
    for rows in (1, 2, 5, 7):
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


@pytest.mark.parametrize("kind", ["int8", "int4", "publisher's"])
def test_a_quantized_row_is_the_same_in_a_pass_of_any_height(kind):
    if kind == "publisher's":
        weight, _ = encodings.encoded(next(iter(encodings.ENCODINGS.values())), 80, 64)
    else:
        weight = packed(torch.randn(80, 64), int(kind[-1]))
    x, bias = torch.randn(24, 64), torch.randn(80)
    alone = torch.stack([weight.linear(row, bias, "cpu") for row in x])
    for rows in (*range(2, 18), 24):
        assert_identical(weight.linear(x[:rows], bias, "cpu"), alone[:rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_float_row_is_the_same_in_a_pass_of_any_height(dtype):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in ((24, 1077), (35, 1077), (35,)))
    alone = torch.cat([ops.linear(row[None], weight, bias, backend="cpu") for row in x])
    for rows in (*range(2, 10), 13, 24):
        assert_identical(ops.linear(x[:rows], weight, bias, backend="cpu"), alone[:rows])


def test_dot_products_give_the_bits_of_plain_multiplications(variant, monkeypatch):
    weights = [packed(torch.randn(70, 256), bits) for bits in (8, 4)]
    weights += [encodings.encoded(encoding, 70, 256)[0] for encoding in encodings.ENCODINGS.values()]
    x = torch.randn(15, 256) * torch.randn(256).exp()
    x[0], x[1] = 1, -1  # every input at an end of its range

    def products():
        return [weight.linear(x[:rows], None, "cpu") for weight in weights for rows in (1, 2, 15)]

    fast, plain = products(), EXTENDED[extension.instruction_set]
    monkeypatch.setattr(extension, "instruction_set", plain)
    with Driver(*variant, plain) if variant else nullcontext(extension.native) as native:
        monkeypatch.setattr(extension, "native", native)
        assert_identical(fast, products())


def test_the_widest_set_is_chosen_on_arm(variant):
    assert subprocess.check_output(variant, text=True).split()[0] == extension.instruction_set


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
