from types import SimpleNamespace

import pytest
import torch

from mamba2_npu.backends import portable
from mamba2_npu.backends.ascend import checks, fused_scan, scan
from mamba2_npu.backends.ascend.samples import CROWDED, CROWDED_BLOCKS, Samples
from tests.ascend import emulator
from tests.closeness import assert_close, assert_identical
from tests.ops import samples

from . import test_scan
from .compare import in_fp64
from .test_scale import far_apart
from .test_scan import run

DTYPES = [torch.bfloat16, torch.float16]


class Fused:
    """As a back end, whose backward follows its forward."""

    def scan_fwd(self, *args):
        y, final_state, *self.kept = fused_scan.fused_scan_fwd(*args)
        return y, final_state

    def scan_bwd(self, *args):
        return fused_scan.fused_scan_bwd(*args, *self.kept)


FUSED = Fused()


@pytest.fixture(autouse=True)
def one_block(chip):
    chip.cores = 2


def arguments(batch=1, length=140, groups=1, per_group=2, d_state=64, dtype=torch.float16, headdim=64, **changes):
    """fp16 by default, since its fp32 products let a comparison see the smallest mistakes."""
    return test_scan.arguments(batch, length, groups, per_group, headdim, d_state, 128, dtype, **changes)


def check(named):
    args = list(named.values())
    assert fused_scan.refusal("fused_scan_fwd", args[2:]) is None and fused_scan.refusal("fused_scan_bwd", args) is None
    return test_scan.check(named, FUSED)


def documents(length, starts):
    seq_idx = torch.zeros(1, length, dtype=torch.int32)
    seq_idx[0, list(starts)] = 3
    return seq_idx.cumsum(1, dtype=torch.int32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("packed", [False, True])
def test_against_the_recurrence(monkeypatch, dtype, packed):
    monkeypatch.setattr(portable, "scan_fwd", FUSED.scan_fwd)
    monkeypatch.setattr(portable, "scan_bwd", FUSED.scan_bwd)
    sample = samples.ssd(length=135, headdim=64, d_state=64, chunk_size=128, state=True, packed=packed)
    sample.check(SimpleNamespace(device="cpu", backend="portable"), dtype, "sliced")


@pytest.mark.parametrize("length", [1, 63, 65, 128, 129])
def test_lengths(length):
    check(arguments(length=length, per_group=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_more_chunks_than_a_flag_counts(dtype):
    """Also several runs of chunks, a head that both vector cores share, and every slot of the scratch used again."""
    length = 17 * 128 + 9
    check(arguments(length=length, per_group=1, dtype=dtype, seq_idx=documents(length, [1024, 1030, 2176])))


@pytest.mark.parametrize(
    ("dtype", "d_state"), [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 64), (torch.float32, 128)]
)
def test_dtypes_and_state_sizes(dtype, d_state):
    A, D = (-0.05 - torch.rand(3)).to(dtype), torch.randn(3, 64).to(dtype)
    check(arguments(per_group=3, d_state=d_state, dtype=dtype, A=A, D=D))


@pytest.mark.parametrize(
    ("dtype", "headdim", "d_state", "skips_by_channel", "cores"),
    [
        (torch.bfloat16, 32, 128, True, 2),
        (torch.bfloat16, 80, 128, False, 2),
        (torch.bfloat16, 80, 256, True, 12),
        (torch.bfloat16, 128, 256, False, 2),
        (torch.float16, 32, 64, False, 12),
        (torch.float16, 64, 256, False, 2),
        (torch.float16, 80, 64, True, 2),
        (torch.float32, 128, 256, True, 2),
    ],
)
def test_other_heads_and_the_widest_state(chip, dtype, headdim, d_state, skips_by_channel, cores):
    """On one block, the three tasks take every slot. On six, two vector cores share each slice."""
    chip.cores = cores
    changes = {"D": torch.randn(2, headdim)} if skips_by_channel else {}
    length = 270 if cores == 2 else 200
    check(arguments(1, length, 1, 2, d_state, dtype, headdim, seq_idx=documents(length, [150]), **changes))


@pytest.mark.parametrize(
    ("batch", "groups", "per_group", "cores", "parts"),
    [(2, 2, 1, 6, 1), (1, 1, 16, 2, 1), (1, 1, 17, 2, 2), (2, 2, 3, 48, 2)],
)
def test_groups_and_cores(chip, batch, groups, per_group, cores, parts):
    chip.cores = cores
    assert fused_scan.head_parts(per_group, batch * groups, cores // 2) >= parts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_scan, "head_parts", lambda *_: parts)
        check(arguments(batch, 20, groups, per_group))


def test_parts_of_unequal_size_do_not_hand_scratch_to_the_other_core(monkeypatch):
    monkeypatch.setattr(fused_scan, "head_parts", lambda *_: 3)  # of 2, 3 and 3 heads
    check(arguments(2, 20, per_group=8))


@pytest.mark.parametrize("absent", [["D"], ["state"], ["d_final"]])
def test_absent_arguments(absent):
    check(arguments(length=20, **dict.fromkeys(absent)))


def test_steps_past_the_last_token_get_no_gradient():
    _, _, _, d_dt, d_dacs, *_ = check(arguments(length=21, spare=1))
    assert not d_dt.flatten(1, 2)[:, 21:].any() and not d_dacs.flatten(1, 2)[:, 21:].any()


@pytest.mark.parametrize("starts", [[1, 64], [127], [128], [70, 71, 72], range(1, 129)], ids=str)
def test_documents(starts):
    check(arguments(length=129, per_group=1, seq_idx=documents(129, starts)))


@pytest.mark.parametrize(
    ("dtype", "ids"), [(torch.int32, [-(2**31), 0, -(2**31), 2**31 - 1]), (torch.int64, [7, 7 + 2**32, 7, -(2**63)])]
)
def test_any_ids_mark_documents(dtype, ids):
    numbers = documents(131, [5, 128, 130]) // 3
    args = list(arguments(length=131, per_group=1, dtype=torch.bfloat16, seq_idx=numbers).values())
    expected = run(FUSED, args)
    args[-1] = torch.tensor(ids, dtype=dtype)[numbers.long()]
    assert_identical(run(FUSED, args), expected)


def test_a_later_document_reads_nothing_from_the_state():
    args = arguments(length=20, per_group=1, dtype=torch.bfloat16, seq_idx=documents(20, [7]))
    args["x"].zero_()
    y, _ = FUSED.scan_fwd(*list(args.values())[2:])
    assert y[:, :7].all() and not y[:, 7:].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_documents_are_untouched_by_each_other(dtype):
    args = arguments(dtype=dtype, seq_idx=documents(140, [70]))
    before = run(FUSED, list(args.values()))
    for name in ("x", "dy"):
        args[name][:, :70] *= 100
    args["state"] *= 1e3
    after = run(FUSED, list(args.values()))

    def second_document(outputs):
        y, final_state, dx, d_dt, d_dacs, _, dB, dC, _, _ = outputs
        return [final_state, *(t[:, 70:140] for t in (y, dx, dB, dC, d_dt.flatten(1, 2), d_dacs.flatten(1, 2)))]

    assert_identical(second_document(before), second_document(after))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1, :1, :1].expand(t.shape),
    ],
)
def test_views(view):
    args = arguments(2, 9, dtype=torch.bfloat16)
    views = [view(value) if value is not None and value.dim() == 4 else value for value in args.values()]
    copies = [None if value is None else value.contiguous() for value in views]
    assert_identical(run(FUSED, views), run(FUSED, copies))


@pytest.mark.parametrize("far_axis", [0, 1])
def test_strides_past_32_bits(far_axis):
    """Rows of the batch may lie that far apart. Tokens that do are copied first."""
    far = {name: far_apart(2, 2 * 64).view(2, 2, 1, 64).transpose(0, far_axis) for name in ("dy", "x", "B", "C")}
    check(arguments(2, 2, per_group=1, dtype=torch.bfloat16, **far))


@pytest.mark.parametrize("step", [50.0, 1e7])
@pytest.mark.parametrize("large", [[2, 131], list(range(100))], ids=["two", "a hundred"])
def test_small_steps_keep_their_digits_after_large_ones(step, large):
    steps = torch.full((1, 140, 2), 1e-3)
    steps[:, large] = step
    args = arguments(steps=steps, A=torch.tensor([-100.0, -3.0]))
    args["x"][:, large] /= step  # so that these tokens do not drown the others' errors
    for name in ("dy", "d_final"):
        args[name] *= 50 / step  # and their dx stays within fp16's range
    check(args)


def test_masked_steps_still_get_their_gradient():
    steps = torch.rand(1, 140, 2) / 64
    steps[:, 30:135] = 0
    check(arguments(steps=steps))


def test_fp16_states_scores_and_their_gradients_may_pass_its_range():
    args = arguments()
    args["state"] *= 1e6
    args["C"] *= 1e-3
    args["dy"] *= 1e-3
    assert check(args)[1].abs().max() > torch.finfo(torch.float16).max

    args = arguments(D=None, state=None, d_final=None)
    for name, scale in (("B", 300), ("C", 300), ("x", 1e-3), ("dy", 1e-3)):
        args[name] *= scale
    assert (args["C"][0, :, 0].float() @ args["B"][0, :, 0].float().T).max() > torch.finfo(torch.float16).max
    check(args)


def test_a_bf16_run_carries_its_state_in_fp32():
    args = arguments(length=1280, per_group=1, dtype=torch.bfloat16, steps=1e-5, A=torch.tensor([-1.0]))
    args["x"].zero_()
    _, final_state = FUSED.scan_fwd(*list(args.values())[2:])
    assert_close(final_state, args["state"] * torch.tensor(-0.0128).exp())  # each chunk's decay rounds to 1 in bf16


@pytest.mark.parametrize("skip_shape", [(2,), (2, 64)], ids=["a D per head", "a D per channel"])
@pytest.mark.parametrize("term", ["x", "state"])
def test_in_bf16_the_decays_and_D_add_no_rounding(term, skip_shape):
    """y is D * x, or else a decayed column of the state, which is past 2^100."""
    args = arguments(length=128, dtype=torch.bfloat16, D=torch.randn(skip_shape))
    args["B"].zero_()
    args["C"][...] = torch.eye(64)[0]
    args["state"] = args["state"].bfloat16().float() * 2.0**100
    args["state" if term == "x" else "x"].zero_()
    operands = list(args.values())[2:]
    exact = portable.scan_fwd(*in_fp64(operands))[0]
    assert (FUSED.scan_fwd(*operands)[0] == exact.bfloat16()).float().mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("largest_step", "headdim", "d_state"),
    [(1 / 64, 64, 64), (1.0, 64, 64), (1 / 8, 80, 256)],
    ids=["long memory", "short memory", "two slices and two slabs"],
)
def test_bf16_errors_are_no_larger_than_the_staged_scan_s(largest_step, headdim, d_state):
    """A head's dA is one sum that cancels, so a single draw's error is mostly chance. Here are 80."""
    squares = 0
    for seed in range(10):
        torch.manual_seed(seed)
        steps, A = torch.rand(1, 160, 8) * largest_step, -1 - 3 * torch.rand(8)
        args = list(arguments(1, 160, 1, 8, d_state, torch.bfloat16, headdim, steps=steps, A=A).values())
        exact = run(portable, in_fp64(args))
        errors = [map(torch.sub, run(kernels, args), exact) for kernels in (FUSED, scan)]
        squares += torch.tensor([[values.square().sum() for values in each] for each in (*errors, exact)])
    fused, staged = (squares[:2] / squares[2]).sqrt()
    names = ["y", "final state", "dx", "d_dt", "d_dacs", "dA", "dB", "dC", "dD", "d_state"]
    ratios = dict(zip(names, (fused / staged).tolist(), strict=True))
    if headdim != 64:  # the two then add dD's exact products in another order, so only fp32's rounding is left
        del ratios["dD"]
        assert fused[names.index("dD")] < 2 * torch.finfo(torch.float32).eps
    assert ratios.pop("dA") < 1.05 and max(ratios.values()) < 1.01, ratios
    others = [index for index, name in enumerate(names) if name not in ("dA", "dD")]  # those could outweigh the rest
    assert fused[others].sum() < staged[others].sum()


@pytest.mark.parametrize("name", ["dy", "x", "dt", "B", "C", "state"])
def test_nan_stays_in_its_row(name):
    args = arguments(2, 9, per_group=1, dtype=torch.bfloat16)
    clean = run(FUSED, list(args.values()))
    args[name][0] = torch.nan
    dirty = run(FUSED, list(args.values()))
    by_row = [index for index, value in enumerate(clean) if value.dim() == 4]
    assert any(dirty[index][0].isnan().any() for index in by_row)
    assert_identical([dirty[index][1] for index in by_row], [clean[index][1] for index in by_row])


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"dtype": torch.float64}, "not torch.float64"),
        ({"headdim": 48}, "headdim is 48"),
        ({"d_state": 512}, "d_state is 512"),
        ({"chunk": 64}, "chunk length is 64"),
        ({"per_group": 1024}, "65536 channels"),
    ],
)
def test_refusals(sizes, reason):
    taken = {"batch": 1, "length": 1, "groups": 1, "headdim": 64, "d_state": 64, "chunk": 128, "dtype": torch.bfloat16}
    args = list(test_scan.arguments(**(taken | sizes)).values())
    assert reason in fused_scan.refusal("fused_scan_fwd", args[2:]) and reason in fused_scan.refusal(
        "fused_scan_bwd", args
    )


PUBLISHED = {
    "130m and Falcon-H1 0.5B": (24, 64, 1, 128),
    "Granite 350M": (48, 32, 1, 128),
    "Granite Tiny": (48, 64, 1, 128),
    "2.7b": (80, 64, 1, 128),
    "Bamba": (128, 64, 1, 128),
    "Codestral": (128, 64, 8, 128),
    "Nemotron 3 Nano": (64, 64, 8, 128),
    "Nemotron Nano 2": (128, 80, 8, 128),
    "Falcon-H1 1.5B": (48, 64, 1, 256),
    "Falcon-H1 7B": (24, 128, 1, 256),
    "Falcon-H1 34B": (32, 128, 2, 256),
    "Zamba2": (112, 64, 2, 64),
}


@pytest.mark.parametrize(("heads", "headdim", "groups", "d_state"), PUBLISHED.values(), ids=PUBLISHED)
def test_published_models_take_it_without_a_copy(chip, heads, headdim, groups, d_state):
    chip.cores = 40
    projected = torch.empty(1, 300, 2 * heads * headdim + 2 * groups * d_state + heads, dtype=torch.bfloat16)
    x = projected[..., : heads * headdim].unflatten(2, (heads, headdim))
    B = projected[..., : groups * d_state].unflatten(2, (groups, d_state))
    steps = torch.empty(1, 3, 128, heads)
    args = [x, None, x, steps, steps, torch.empty(heads), B, B, None, None, None]
    assert fused_scan.refusal("fused_scan_bwd", args) is None
    assert all(fused_scan.as_operand(tensor) is tensor for tensor in (x, B))
    with emulator.counting(compute=False) as launches:
        run(FUSED, args)
    assert len(launches) == 2 + 3


@pytest.mark.parametrize("blocks", [20, 24])
def test_the_self_check_cuts_up_the_work_as_a_real_call_does(blocks):
    """Nothing else compares the kernels on a device."""
    found = []
    for sizes in checks._sizes("fused_scan_bwd_float32", torch.float32):
        chunks, group_heads = -(-sizes.length // 128), sizes.heads // sizes.groups
        parts = fused_scan.head_parts(group_heads, sizes.batch * chunks * sizes.groups, blocks)
        tasks = sizes.batch * chunks * sizes.groups * parts
        heads = fused_scan.block_slices(group_heads, sizes.batch * sizes.groups, blocks)
        found.append(
            (heads == 1, heads == 2, chunks > 8, parts > 1, parts == 1, tasks > 2 * blocks, group_heads > 2 * parts)
        )
    assert all(map(any, zip(*found, strict=True)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_self_check_has_each_head_and_state_size(dtype):
    sizes = checks._sizes(checks.check_name("fused_scan_bwd", dtype), dtype)
    assert {each.headdim for each in sizes} == set(fused_scan.HEADDIMS)
    assert {each.d_state for each in sizes} == set(fused_scan.D_STATES)


def test_one_case_of_the_self_check_has_all_that_a_real_model_s_call_has():
    sizes, blocks = CROWDED, CROWDED_BLOCKS
    chunks = -(-sizes.length // 128)
    assert sizes in checks._sizes("fused_scan_fwd_bfloat16", torch.bfloat16) and (sizes.d_state, sizes.extras) == (
        128,
        True,
    )
    assert fused_scan.head_parts(sizes.heads, chunks, blocks) == 1 and sizes.heads >= 8
    assert fused_scan.block_slices(sizes.heads, 1, blocks) == 2
    assert chunks > 8 and chunks // blocks > 4  # several runs of chunks, and the scratch's four slots go round

    _, _, dacs, *_, documents = Samples(sizes, torch.bfloat16, torch.device("cpu")).scan_fwd()
    at_ends = documents[0, 127::128]
    whole = at_ends[1:] == at_ends[:-1]
    assert not whole.all() and dacs[0, 1:-1, -1][whole].exp().max() > 0.1  # a lost carry would show
