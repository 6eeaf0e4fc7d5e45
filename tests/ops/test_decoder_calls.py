"""The decoder's ops as torch sees them, and what they refuse."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from mamba2_npu import ops
from mamba2_npu.backends import graph_capture, portable
from mamba2_npu.backends.graphs import CannotCapture
from mamba2_npu.ops import varlen_padded
from mamba2_npu.ops.embedding import embedding
from mamba2_npu.ops.pointwise import concat, replace_columns, scaled_add
from mamba2_npu.ops.step import step_varlen
from tests.closeness import assert_close, assert_identical
from tests.conftest import Target
from tests.ops.decoder.tensors import integers, placed
from tests.quantization.kernels import packed


def drawn(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def quantized(*shape):
    weight = packed(torch.randn(shape), 8)
    return ops.ExpertWeights(weight.packed, weight.scales)


def embed(ids, weight, backend):
    return embedding(ids, weight, None, 0, len(weight), None, None, weight.dtype, backend)


def sequences(**others):
    return {name: integers(values) for name, values in dict(cu_seqlens=[0, 1, 3], **others).items()}


# Each op, the arguments of a call with three tokens, and its operations.
CALLS = {
    "activation": (ops.activation, lambda: drawn(x=(3, 5), other=(3, 5)) | dict(kind="silu"), 30),
    "add_rms_norm": (ops.add_rms_norm, lambda: drawn(x=(3, 5), weight=5) | dict(residual=None), 75),
    "causal_conv_varlen": (
        ops.causal_conv_varlen,
        lambda: drawn(x=(3, 5), state=(4, 4, 5), weight=(5, 4)) | sequences(slots=[2, 0], num_accepted=[2, 1]),
        2 * 15 * 4,
    ),
    "ssd_varlen": (
        ops.ssd_varlen,
        lambda: (
            drawn(x=(3, 2, 5), state=(4, 2, 5, 7), dt=(3, 2), A=2, B=(3, 1, 7), C=(3, 1, 7))
            | sequences(slots=[[2, 3], [0, 1]], num_accepted=[2, 1])
        ),
        4 * 30 * 7,
    ),
    "step_varlen": (
        step_varlen,
        lambda: (
            drawn(xBC=(3, 24), dt=(3, 2), conv_state=(4, 3, 24), ssm_state=(4, 2, 5, 7), conv_weight=(24, 4))
            | drawn(conv_bias=24, A_log=2, dt_bias=2)
            | sequences(slots=[2, 0], num_accepted=[1, 1])
        ),
        3 * (2 * 24 * 4 + 4 * 70),
    ),
    "paged_attention": (
        ops.paged_attention,
        lambda: (
            drawn(query=(3, 4, 5), key=(3, 2, 5), value=(3, 2, 5), key_cache=(4, 2, 3, 5), value_cache=(4, 2, 3, 5))
            | sequences(block_tables=[[3, 1], [0, 2]], context_lens=[5, 2])
        ),
        4 * 60 * 6,
    ),
    "rope": (
        ops.rope,
        lambda: drawn(query=(3, 4, 5), key=(3, 2, 5), inv_freq=2) | dict(positions=integers([4, 0, 1])),
        6 * 3 * 6 * 2,
    ),
    "route": (ops.route, lambda: drawn(x=(3, 5), weight=(6, 5)) | dict(top_k=2), 2 * 3 * 30),
    "experts": (
        ops.experts,
        lambda: (
            drawn(x=(3, 5), weights=(3, 2), down=(4, 5, 32))
            | dict(up=ops.ExpertWeights(**drawn(weight=(4, 64, 5), lora_down=(4, 2, 5), lora_up=(4, 2, 64))))
            | dict(ids=integers([[0, 3], [3, 1], [1, 0]]))
        ),
        2 * 6 * (3 * 5 * 32 + 2 * (5 + 64)),
    ),
    "lora": (ops.lora, lambda: drawn(x=(3, 5), down=(2, 5), up=(2, 7), base=(3, 7)), 2 * 3 * (10 + 14)),
    "scaled_add": (scaled_add, lambda: drawn(x=(3, 5), other=(3, 5)), 30),
    "concat": (concat, lambda: drawn(left=(3, 5), right=(3, 2)), 0),
    "replace_columns": (replace_columns, lambda: drawn(x=(3, 5), values=(3, 2)) | dict(columns=integers([4, 1])), 0),
    "embedding": (embed, lambda: drawn(weight=(4, 5)) | dict(ids=integers([3, 0, 3])), 0),
}
STATES = {"causal_conv_varlen": ["state"], "ssd_varlen": ["state"], "paged_attention": ["key_cache", "value_cache"]}
STATES["step_varlen"] = ["conv_state", "ssm_state"]


def arguments(name, target, layout="contiguous"):
    def place(key, value):
        own = "contiguous" if (name, key) == ("ssd_varlen", "state") or key.endswith("_state") else layout
        return tree_map_only(torch.Tensor, lambda tensor: placed(target, own, tensor)[0], value)

    return {key: place(key, value) for key, value in CALLS[name][1]().items()} | dict(backend=target.backend)


def registered_call(name, target, layout="contiguous"):
    """The torch.library op that the public one calls, and its arguments."""
    calls, given = [], arguments(name, target, layout)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "mamba2_npu":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Recorder():
        CALLS[name][0](**given)
    (call,) = calls
    return call


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(target, name):
    op, args = registered_call(name, target, "reversed")
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_meta_outputs_are_like_the_real_ones(target, name):
    real, meta = (
        tree_leaves(CALLS[name][0](**arguments(name, where, "reversed"))) for where in (target, Target("meta", "auto"))
    )
    assert [(t.shape, t.dtype, t.stride()) for t in meta] == [(t.shape, t.dtype, t.stride()) for t in real]


@pytest.mark.parametrize("name", CALLS)
def test_fp64_falls_to_the_portable_form(name):
    given = arguments(name, Target("cpu", "auto"))
    wide = tree_map_only(torch.Tensor, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, given)
    exact = CALLS[name][0](**wide)
    assert tree_leaves(exact)[0].dtype == torch.float64
    assert_close(CALLS[name][0](**given), exact)


@pytest.mark.parametrize("name", CALLS)
def test_the_flop_counter(target, name):
    given = arguments(name, target)
    with FlopCounterMode(display=False) as counter:
        CALLS[name][0](**given)
    assert counter.get_total_flops() == CALLS[name][2]


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("experts", "add_rms_norm")])
def test_a_portable_form_reads_nothing_on_the_host(name):
    """A meta tensor has no values to read."""
    op, args = registered_call(name, Target("meta", "portable"))
    y = getattr(varlen_padded, name)(*args) if hasattr(varlen_padded, name) else getattr(portable, name)(*args[:-1])
    assert [t.shape for t in tree_leaves(y)] == [t.shape for t in tree_leaves(op(*args))]


@pytest.mark.parametrize(("name", "state"), [(name, state) for name in STATES for state in STATES[name]])
def test_a_backward_notices_that_a_state_changed(target, name, state):
    given = arguments(name, target)
    loss = (given[state] * torch.ones_like(given[state]).requires_grad_()).sum()
    CALLS[name][0](**given)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["causal_conv_varlen", "ssd_varlen"])
def test_an_unchecked_num_accepted_reaches_no_other_sequence(name):
    """A device's values pass the checks unread, as these do."""
    op, args = registered_call(name, Target("cpu", "portable"))
    state, num_accepted = args[1], args[-5]
    state[:2], num_accepted[0] = torch.nan, 3
    assert op(*args)[0].isfinite().all()


def test_a_graph_follows_has_state_or_refuses_it():
    given, capture = arguments("causal_conv_varlen", Target("cpu", "cpu")), graph_capture(torch.device("cpu"))
    with pytest.raises(CannotCapture, match="has_state is bool"):
        capture(lambda: ops.causal_conv_varlen(**given, has_state=torch.tensor([True, True])))
    has_state = integers([1, 1])
    graph = capture(lambda: ops.causal_conv_varlen(**given, has_state=has_state))
    has_state.zero_()
    assert_identical(graph.replay(), ops.causal_conv_varlen(**given | dict(state=torch.zeros(4, 4, 5))))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("causal_conv_varlen", "num_accepted", 3, "does not fit"),
        ("causal_conv_varlen", "cu_seqlens", 4, "does not fit"),
        ("ssd_varlen", "num_accepted", 3, "does not fit"),
        ("ssd_varlen", "cu_seqlens", 0, "does not fit"),
        ("step_varlen", "cu_seqlens", 4, "does not fit"),
        ("paged_attention", "context_lens", 5, "does not fit"),
        ("paged_attention", "block_tables", 4, "does not fit"),
        ("paged_attention", "cu_seqlens", 4, "does not fit"),
        ("replace_columns", "columns", 5, "no such column"),
        ("embedding", "ids", 4, "out of range"),
    ],
)
def test_a_replay_refuses_what_would_reach_outside_a_tensor(name, key, value, message):
    given = arguments(name, Target("cpu", "cpu"))
    graph = graph_capture(torch.device("cpu"))(lambda: CALLS[name][0](**given))
    given[key][-1] = value
    with pytest.raises(ValueError, match=message):
        graph.replay()


_32_WIDE = dict(x=torch.ones(3, 32), down=torch.ones(4, 32, 32))


@pytest.mark.parametrize("backend", ["portable", "cpu"])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("activation", dict(kind="tanh"), "the activation is 'tanh'; expected one of silu"),
        ("add_rms_norm", dict(residual=torch.ones(3, 5).half()), "residual has dtype torch.float16"),
        ("causal_conv_varlen", dict(state=torch.ones(4, 2, 5)), "state holds 2 inputs; expected at least 3"),
        ("causal_conv_varlen", dict(state=torch.ones(4, 4, 5, requires_grad=True)), "state requires a gradient"),
        ("causal_conv_varlen", dict(slots=[2, 2]), r"slots has \[2, 2\]; expected rows .* no two sequences share"),
        ("causal_conv_varlen", dict(slots=[2, 4]), r"slots has \[2, 4\]; expected rows of the state's 4"),
        ("causal_conv_varlen", dict(num_accepted=[3, 1]), r"num_accepted has \[3, 1\].* from 0 to 2"),
        ("causal_conv_varlen", dict(num_accepted=[-1, 1]), r"num_accepted has \[-1, 1\]"),
        ("causal_conv_varlen", dict(cu_seqlens=[0, 0, 3]), r"sequences of \[0, 3\] tokens; expected both from 0 to 2"),
        ("causal_conv_varlen", dict(cu_seqlens=[0, 2, 1]), r"cu_seqlens has \[0, 2, 1\]"),
        ("causal_conv_varlen", dict(cu_seqlens=[0, 2, 4]), r"cu_seqlens has \[0, 2, 4\]"),
        ("causal_conv_varlen", dict(num_decodes=2), "by at most 1 for the first num_decodes = 2"),
        ("causal_conv_varlen", dict(max_seqlen=1), "by at most max_seqlen = 1"),
        ("ssd_varlen", dict(slots=[[2, 3], [0, 3]]), "no two sequences share"),
        ("ssd_varlen", dict(slots=[2, 0]), r"slots has shape \[2\]; expected \[2, tokens\]"),
        ("ssd_varlen", dict(slots=[[], []]), "columns_of_slots is 0"),
        ("ssd_varlen", dict(num_accepted=[1, 3]), r"num_accepted has \[1, 3\]"),
        ("ssd_varlen", dict(cu_seqlens=[0, 3, 3]), r"sequences of \[3, 0\] tokens"),
        ("ssd_varlen", dict(state=torch.ones(4, 2, 7, 5).mT), "expected each head's part to be contiguous"),
        ("step_varlen", dict(slots=[2, 2]), "no two sequences share"),
        ("step_varlen", dict(num_accepted=[1, 2]), r"num_accepted has \[1, 2\].* from 0 to 1"),
        ("paged_attention", dict(context_lens=[6, 2]), "context_lens has 6, before 1 new tokens"),
        ("paged_attention", dict(context_lens=[5, -1]), "context_lens has -1"),
        ("paged_attention", dict(block_tables=[[3, -1], [0, 2]]), r"block_tables has \[3, -1\]"),
        ("paged_attention", dict(block_tables=[[3, 1], [0, 4]]), r"block_tables has \[0, 4\] .* 4 pages"),
        ("paged_attention", dict(cu_seqlens=[0, 1, 2]), "cu_seqlens ends at 2; expected the 3 tokens"),
        ("paged_attention", dict(query=torch.ones(3, 3, 5)), "key has 2 heads; expected a divisor of the 3"),
        ("rope", dict(inv_freq=torch.ones(3)), "inv_freq has 3 values; expected at most half of head_dim = 5"),
        ("route", dict(top_k=7), "top_k is 7; expected at most the 6"),
        ("route", dict(groups=4), "top_groups is 1 of 4 groups"),
        ("experts", dict(ids=[[0, 4], [3, 1], [1, 0]]), "an expert's number is out of range"),
        ("experts", dict(ids=[[0, -1], [3, 1], [1, 0]]), "an expert's number is out of range"),
        ("experts", dict(gated=False), r"up has shape \[4, 64, 5\]; expected \[4, 32, 5\]"),
        ("experts", dict(down=None), "down is a NoneType"),
        ("experts", dict(up=quantized(4, 64, 32)), "up is quantised and has 5 inputs; expected a multiple of 32"),
        (
            "experts",
            dict(_32_WIDE, up=quantized(4, 64, 32)._replace(weight=torch.ones(4, 4, 2, 16).int())),
            "up has 2 words a row; expected 4 in int4 or 8 in int8",
        ),
        ("lora", dict(up=torch.ones(3, 7)), r"up has shape \[3, 7\]; expected \[2, out_features\]"),
    ],
)
def test_refused(name, change, message, backend):
    change = {key: integers(value) if isinstance(value, list) else value for key, value in change.items()}
    given = arguments(name, Target("cpu", backend)) | change
    states = [given[key] for key in STATES.get(name, ())]
    before = [state.clone() for state in states]
    with pytest.raises((ValueError, TypeError), match=message):
        CALLS[name][0](**given)
    assert_identical(states, before)
