import itertools
from types import SimpleNamespace

import pytest
import torch

from mamba2_npu.backends import CHUNK_LENGTH, portable
from mamba2_npu.backends.ascend import checks, scan
from mamba2_npu.backends.ascend.samples import Samples
from mamba2_npu.backends.ascend.scan.stages import Stages
from mamba2_npu.backends.ascend.scan.tiling import MAX_CHUNK_LENGTH, MAX_D_STATE, MAX_HEADDIM
from tests.closeness import assert_close, assert_identical
from tests.ops import samples

from .compare import DTYPES, column_slice, in_fp64
from .test_scale import far_apart

pytestmark = pytest.mark.usefixtures("chip")


def arguments(
    batch=2, length=21, groups=2, per_group=2, headdim=5, d_state=7, chunk=8, dtype=torch.float32, spare=0, **changes
):
    """Those of `scan_bwd`, by name. NaN surrounds the activations, and follows the last real step."""
    heads, chunks = groups * per_group, -(-length // chunk) + spare
    A = changes.get("A", -0.05 - torch.rand(heads))
    dt = torch.full((batch, chunks * chunk, heads), torch.nan)
    dt[:, :length] = changes.pop("steps", torch.rand(batch, length, heads) * 2 / chunk)
    dt = dt.unflatten(1, (chunks, chunk))
    return {
        "dy": column_slice(batch, length, heads, headdim, dtype=dtype),
        "d_final": torch.randn(batch, heads, headdim, d_state),
        "x": column_slice(batch, length, heads, headdim, dtype=dtype),
        "dt": dt,
        "dacs": (dt * A).cumsum(2),
        "A": A,
        "B": column_slice(batch, length, groups, d_state, dtype=dtype),
        "C": column_slice(batch, length, groups, d_state, dtype=dtype),
        "D": torch.randn(heads),
        "state": torch.randn(batch, heads, headdim, d_state),
        "seq_idx": None,
    } | changes


def run(backend, args):
    return [*backend.scan_fwd(*args[2:]), *backend.scan_bwd(*args)]


def check(named, kernels=scan):
    """Compares every output of both directions with the portable kernels' in fp64, and returns them."""
    args = list(named.values())
    assert scan.refusal("scan_fwd", args[2:]) is None and scan.refusal("scan_bwd", args) is None
    actual, expected = run(kernels, args), run(portable, in_fp64(args))
    dtype = named["x"].dtype
    activations = [0, 2, 6, 7]  # y, dx, dB and dC
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.dtype == (dtype if index in activations else torch.float32) and got.is_contiguous()
        # With fp16 activations only they are rounded; with bf16, the products' operands are too.
        assert_close([got], [wanted], dtype if dtype == torch.bfloat16 else got.dtype, floor=1e-6)
    return actual


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("packed", [False, True])
def test_against_the_recurrence(monkeypatch, dtype, packed):
    monkeypatch.setattr(portable, "scan_fwd", scan.scan_fwd)
    monkeypatch.setattr(portable, "scan_bwd", scan.scan_bwd)
    sample = samples.ssd(length=45, headdim=12, d_state=9, chunk_size=20, state=True, packed=packed)
    sample.check(SimpleNamespace(device="cpu", backend="portable"), dtype, "sliced")


@pytest.mark.parametrize(
    ("headdim", "d_state"), [(32, 16), (64, 128), (80, 17), (128, 256), (1, 1), (MAX_HEADDIM, 3), (2, MAX_D_STATE)]
)
@pytest.mark.parametrize("cores", [1, 40])
def test_head_and_state_sizes(chip, cores, headdim, d_state):
    chip.cores = cores
    check(arguments(1, 150, 1, 2, headdim, d_state, chunk=128, D=torch.randn(2, headdim)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_copies_for_the_usual_sizes(chip, dtype):
    """The last chunk has a full tile and a short one, so a head goes through the general code too."""
    chip.cores = 3
    check(arguments(1, 200, 2, 2, 64, 128, chunk=128, dtype=dtype))


@pytest.mark.parametrize(
    ("length", "chunk"), [(1, 128), (7, 1), (16, 16), (17, 16), (31, 16), (100, 128), (70, 33), (300, 256), (135, 2)]
)
def test_lengths_and_chunks(chip, length, chunk):
    chip.cores = 3
    check(arguments(1, length, 1, chunk=chunk))


@pytest.mark.parametrize(("groups", "per_group"), [(1, 1), (5, 1), (1, 19), (3, 7)])
@pytest.mark.parametrize("cores", [1, 7, 48])
def test_groups_and_cores(chip, cores, groups, per_group):
    chip.cores = cores
    check(arguments(2, 11, groups, per_group))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_group_cut_into_parts_and_strips(dtype):
    check(arguments(1, 100, 2, 9, chunk=90, dtype=dtype))


def test_the_largest_sizes_fit_on_the_chip(chip):
    chip.cores = 1
    args = arguments(1, MAX_CHUNK_LENGTH, 1, 1, MAX_HEADDIM, 8, MAX_CHUNK_LENGTH, D=torch.randn(1, MAX_HEADDIM))
    check(args)
    check(arguments(1, 130, 1, 11, 1, 1, chunk=130))  # more heads than a run of so long a chunk holds


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"headdim": MAX_HEADDIM + 1}, "headdim is 513"),
        ({"d_state": MAX_D_STATE + 1}, "d_state is 2049"),
        ({"length": 300, "chunk": MAX_CHUNK_LENGTH + 1}, "chunk length is 257"),
        ({"dtype": torch.float64}, "float64"),
    ],
)
def test_refusals(sizes, reason):
    args = list(arguments(**sizes).values())
    assert reason in scan.refusal("scan_fwd", args[2:]) and reason in scan.refusal("scan_bwd", args)


@pytest.mark.parametrize(("dtype", "parameter_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_dtypes(dtype, parameter_dtype):
    A, D = (-0.05 - torch.rand(4)).to(parameter_dtype), torch.randn(4, 19).to(parameter_dtype)
    check(arguments(length=40, headdim=19, chunk=18, dtype=dtype, A=A, D=D))


@pytest.mark.parametrize("absent", [["D"], ["state"], ["d_final"], ["D", "state", "d_final"]])
def test_absent_arguments(absent):
    check(arguments(**dict.fromkeys(absent)))


def test_steps_past_the_last_token_get_no_gradient():
    _, _, _, d_dt, d_dacs, *_ = check(arguments(spare=2))
    assert not d_dt.flatten(1, 2)[:, 21:].any() and not d_dacs.flatten(1, 2)[:, 21:].any()


@pytest.mark.parametrize("starts", [[0], [1], [7], [8], [9, 10, 11], [3, 16], [20], range(21)], ids=str)
def test_documents(starts):
    seq_idx = torch.zeros(2, 21, dtype=torch.int32)
    seq_idx[1, list(starts)] = 3
    check(arguments(seq_idx=seq_idx.cumsum(1, dtype=torch.int32)))


def test_a_document_is_untouched_by_the_one_before():
    args = arguments(seq_idx=(torch.arange(21) >= 11).int().repeat(2, 1))
    y, final_state = scan.scan_fwd(*list(args.values())[2:])
    args["x"][:, :11] *= 1e6
    args["state"] *= 1e6
    other_y, other_state = scan.scan_fwd(*list(args.values())[2:])
    assert_identical([y[:, 11:], final_state], [other_y[:, 11:], other_state])


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1, :1, :1].expand(t.shape),
        lambda t: t[..., :1].expand(t.shape),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views(view, dtype):
    args = arguments(length=24, dtype=dtype)
    views = [view(value) if value is not None and value.dim() == 4 else value for value in args.values()]
    copies = [None if value is None else value.contiguous() for value in views]
    assert_identical(run(scan, views), run(scan, copies))


def test_strides_past_32_bits():
    far = {name: far_apart(2, 3, 2, 4) for name in ("dy", "x", "B", "C")}
    check(arguments(2, 3, 2, 1, 4, 4, chunk=2, **far))


@pytest.mark.parametrize("step", [50.0, 1e7])
def test_small_steps_keep_their_digits_after_a_large_one(step):
    steps = torch.full((1, 40, 2), 1e-3)
    steps[:, [2, 21]] = step
    args = arguments(1, 40, 1, chunk=16, steps=steps, A=torch.tensor([-100.0, -3.0]))
    args["x"][:, [2, 21]] /= step  # so that these tokens do not drown the others' errors
    check(args)


def test_fp16_states_may_pass_its_range():
    args = arguments(dtype=torch.float16)
    args["state"] *= 1e6
    args["C"] *= 1e-3
    y, final_state = scan.scan_fwd(*list(args.values())[2:])
    expected = portable.scan_fwd(*in_fp64(list(args.values())[2:]))
    assert final_state.abs().max() > torch.finfo(torch.float16).max
    assert_close([y, final_state], expected, torch.float16)


def test_a_bf16_run_carries_its_state_in_fp32():
    args = arguments(1, 600, 1, 1, chunk=2, dtype=torch.bfloat16, steps=1e-4, A=torch.tensor([-1.0]))
    args["x"].zero_()
    _, final_state = scan.scan_fwd(*list(args.values())[2:])
    assert_close(final_state, args["state"] * torch.tensor(-0.06).exp())  # each chunk's decay rounds to 1 in bf16


@pytest.mark.parametrize("name", ["dy", "x", "dt", "B", "C", "state"])
def test_nan_stays_in_its_row(chip, name):
    chip.cores = 1
    args = arguments()
    clean = run(scan, list(args.values()))
    args[name][0] = torch.nan
    dirty = run(scan, list(args.values()))
    by_row = [index for index, value in enumerate(clean) if value.dim() == 4]
    assert any(dirty[index][0].isnan().any() for index in by_row)
    assert_identical([dirty[index][1] for index in by_row], [clean[index][1] for index in by_row])


def test_every_product_takes_its_operands_as_they_lie(monkeypatch):
    """CANN's batched product copies an operand unless it, or its transpose, is contiguous."""
    operands, bmm = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda *pair: operands.extend(pair) or bmm(*pair))
    run(scan, list(arguments().values()))
    assert len(operands) == 2 * (4 + 11)
    assert all(operand.is_contiguous() or operand.mT.is_contiguous() for operand in operands)


@pytest.mark.parametrize("kernel", ["scan_fwd", "scan_bwd"])
def test_the_self_check_cuts_up_the_work_as_a_real_call_does(chip, monkeypatch, kernel):
    """Nothing else compares the kernels on a device, and small sizes give each core one piece of one head."""
    chip.cores = 48
    calls = []

    def record(case, sizes, device):
        *args, _, seq_idx = case.arguments(Samples(sizes, case.dtype, device))[-9:]
        calls.append(Stages(*args, seq_idx))
        return 0.0

    monkeypatch.setattr(checks, "largest_error", record)
    checks.disagreement(kernel, torch.device("cpu"))
    assert any(call.shape.chunk == CHUNK_LENGTH["npu"] and call.shape.chunks > 1 for call in calls)
    assert any(strips > 1 and parts > 1 for _, strips, parts in (call.strips for call in calls))
    assert any(call.shape.chunk > call.shape.head_rows for call in calls)
    usual = {
        call.x.dtype for call in calls if (call.shape.chunk, call.shape.headdim, call.shape.d_state) == (128, 64, 128)
    }
    assert usual == set(DTYPES)  # each has its own copy of the loops
    assert any(min(call.head_chunks // chip.cores, call.shape.heads) > 8 for call in calls)  # past one block of heads
