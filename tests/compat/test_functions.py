"""Upstream's functions, with its layouts and defaults, against their definitions in fp64."""

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu import Mamba2Block
from mamba2_npu.nn import reference
from tests.closeness import assert_close, assert_identical, with_gradients
from tests.ops.oracles import convolve, exact, on, recur, scan_operands

SCAN = "ops.triton.ssd_combined.mamba_chunk_scan_combined"
FUSED = "ops.triton.ssd_combined.mamba_split_conv1d_scan_combined"
UPDATE = "ops.triton.selective_state_update.selective_state_update"
IDS = torch.tensor([[0] * 2 + [1] * 5 + [2] * 4], dtype=torch.int32)
BOUNDS = torch.tensor([0, 2, 7, 11], dtype=torch.int32)


def renamed(values):
    return {"initial_states" if name == "state" else name: value for name, value in values.items()}


def test_the_scan_applies_no_softplus_by_default(upstream, device):
    values = {name: value for name, value in scan_operands().items() if name in ("x", "dt", "A", "B", "C")}
    given, wanted = on(device, values), exact(values)
    expected = recur(**wanted, softplus=False)[0]
    assert_close(with_gradients(upstream(SCAN)(**given, chunk_size=256), given), with_gradients(expected, wanted))


@pytest.mark.parametrize("documents", [("seq_idx",), ("cu_seqlens",), ("seq_idx", "cu_seqlens")], ids="+".join)
def test_the_scan_with_every_option(upstream, device, documents):
    values = scan_operands(batch=1)
    given, wanted = on(device, values), exact(values)
    options = {name: {"seq_idx": IDS, "cu_seqlens": BOUNDS}[name].to(device) for name in documents}
    options |= {"chunk_size": 4, "dt_softplus": True, "dt_limit": (0.7, 1.2), "return_final_states": True}
    expected = recur(**wanted, seq_idx=IDS, dt_limit=(0.7, 1.2))
    actual = upstream(SCAN)(**renamed(given), **options)
    assert_close(with_gradients(actual, given), with_gradients(expected, wanted))
    if "cu_seqlens" in documents:
        *actual, states = upstream(SCAN)(**renamed(given), **options, return_varlen_states=True)
        assert_close(actual, recur(**wanted, seq_idx=IDS, dt_limit=(0.7, 1.2)))
        for state, end in zip(states, BOUNDS[1:], strict=True):
            prefix = {name: wanted[name][:, :end] for name in ("x", "z", "dt", "B", "C")}
            assert_close(state, recur(**wanted | prefix, seq_idx=IDS, dt_limit=(0.7, 1.2))[1][0])


def test_initial_states_belong_to_document_zero(upstream):
    values = scan_operands()
    y = upstream(SCAN)(**renamed(values), chunk_size=4, seq_idx=torch.tensor([[0], [3]]).expand(2, 11))
    values["state"][1] = 0
    assert_close(y, recur(**exact(values), softplus=False)[0])


def test_the_scan_takes_mixed_precision(upstream, device):
    values = scan_operands(batch=1)
    values |= {name: values[name].bfloat16() for name in ("x", "C", "state")}
    options = {"cu_seqlens": torch.tensor([0, 11]), "return_final_states": True, "return_varlen_states": True}
    for state_dtype in (None, torch.float32):
        results = upstream(SCAN)(**renamed(on(device, values)), chunk_size=4, state_dtype=state_dtype, **options)
        assert [each.dtype for each in results] == [torch.bfloat16, torch.float32, state_dtype or torch.bfloat16]
        assert_close(results[:2], recur(**exact(values), softplus=False), torch.bfloat16)


@pytest.mark.parametrize(
    "options",
    [{"norm_before_gate": True, "ngroups": 2, "bias": True}, {"d_ssm": 8, "D_has_hdim": True, "rmsnorm": False}],
)
def test_the_fused_function_is_the_rest_of_the_block(upstream, device, options):
    block = Mamba2Block(8, d_state=3, headdim=4, norm_eps=1e-6, dt_limit=(0.01, 0.05), **options).to(device)
    x, state = torch.randn(1, 11, 8, device=device), block.init_state(1)
    state.ssm.normal_()
    actual = upstream(FUSED)(
        *(block.in_proj(x), block.conv1d.weight[:, 0], block.conv1d.bias, block.dt_bias, -block.A_log.exp()),
        *(block.D if block.norm else block.D.view(-1, 4), 4, state.ssm, IDS.to(device), block.dt_limit, True),
        rmsnorm_weight=block.norm and block.norm.weight,
        outproj_weight=block.out_proj.weight,
        outproj_bias=block.out_proj.bias,
        headdim=4 if block.norm else None,
        ngroups=block.ngroups,
    )
    y, final = reference.forward(block, x, seq_idx=IDS, state=state)
    parameters = list(block.parameters())
    assert_close(with_gradients(actual, parameters), with_gradients((y, final.ssm), parameters))


def test_the_state_update_with_expanded_operands_and_indices(upstream, device):
    values = scan_operands(length=1)
    expected, states = recur(**exact(values))
    v = {name: value.to(device) for name, value in values.items()}
    pool = torch.stack([v["state"][1], v["state"][0]])
    y = upstream(UPDATE)(
        *(pool, v["x"][:, 0], v["dt"][:, 0, :, None].expand(2, 4, 3), v["A"][:, None, None].expand(4, 3, 5)),
        *(v["B"][:, 0], v["C"][:, 0], v["D"], v["z"][:, 0], v["dt_bias"][:, None].expand(4, 3), True),
        state_batch_indices=torch.tensor([1, -7], device=device),
    )
    assert_close((y[0], pool[1]), (expected[0, 0], states[0]))
    assert_identical((y[1], pool[0]), (torch.zeros(4, 3), values["state"][1]))


def test_the_state_update_without_heads_and_with_a_full_decay(upstream):
    (x, dt), (B, C), A, D = torch.randn(2, 2, 6), torch.randn(2, 2, 5), -torch.rand(6, 5), torch.randn(6)
    state = torch.randn(2, 6, 5)
    expected = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[:, None]
    y = upstream(UPDATE)(state, x, dt, A, B, C, D)
    assert_close((y, state), ((expected * C[:, None]).sum(-1) + D * x, expected))


@pytest.mark.parametrize("activation", [None, "swish"])
def test_the_convolution_takes_channels_first(upstream, device, activation):
    shapes = {"x": (2, 6, 9), "weight": (6, 4), "bias": (6,), "initial_states": (2, 6, 3)}
    values = {name: torch.randn(shape) for name, shape in shapes.items()}
    given, wanted, out = on(device, values), exact(values), torch.empty(2, 6, 3, device=device)
    actual = upstream("causal_conv1d.causal_conv1d_fn")(
        **given, return_final_states=True, final_states_out=out, activation=activation
    )
    whole = torch.cat([wanted["initial_states"], wanted["x"]], dim=2)
    y = convolve(whole.mT, wanted["weight"], wanted["bias"]).mT[..., 3:]
    assert actual[0].is_contiguous() and actual[1] is out
    expected = F.silu(y) if activation else y, whole[..., -3:]
    assert_close(with_gradients(actual, given), with_gradients(expected, wanted))


def test_packed_convolution_and_its_continuation(upstream, device):
    x, weight, bias, token = torch.randn(11, 6), torch.randn(6, 4), torch.randn(6), torch.randn(3, 6)
    documents = zip(x.split([2, 5, 4]), token[:, None], strict=True)
    expected = [convolve(torch.cat(each)[None], weight, bias)[0] for each in documents]
    x, weight, bias, token = (each.to(device) for each in (x, weight, bias, token))
    ids = IDS.masked_fill(IDS == 2, -1).to(device)
    y = upstream("causal_conv1d.causal_conv1d_fn")(x.T[None], weight, bias, ids)
    assert_close(y[0].T, torch.cat([expected[0][:-1], expected[1][:-1], torch.zeros(4, 6)]))
    states = upstream("causal_conv1d.causal_conv1d_varlen.causal_conv1d_varlen_states")(x, BOUNDS.to(device), 4)
    y = upstream("causal_conv1d.causal_conv1d_update")(token, states, weight, bias)
    assert_close(y, torch.stack([each[-1] for each in expected]))
    assert_identical(states[0].T, torch.cat([torch.zeros_like(x[:1]), x[:2], token[:1]]))


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("options", [{}, {"norm_before_gate": False, "group_size": 4}], ids=str)
def test_gated_norms(upstream, device, kind, options):
    norm = upstream(f"ops.triton.layernorm_gated.{kind}")(8, device=device, **options)
    for parameter in norm.parameters():
        parameter.data.normal_()
    values = {"x": torch.randn(2, 3, 8), "z": torch.randn(2, 3, 8)}
    given, wanted = on(device, values), exact(values | dict(norm.named_parameters()))
    gate, size = F.silu(wanted["z"]), options.get("group_size", 8)
    x = wanted["x"] * gate if options else wanted["x"]
    if kind == "LayerNorm":
        x = x - x.unflatten(-1, (-1, size)).mean(-1).repeat_interleave(size, -1)
    y = (reference.rms_norm(x, wanted["weight"], 1e-5, size) + wanted.get("bias", 0)) * (1 if options else gate)
    assert_close(with_gradients(norm(**given), [*given.values(), *norm.parameters()]), with_gradients(y, wanted))
    function = upstream(f"ops.triton.layernorm_gated.{kind.lower()}_fn")
    assert_close(function(given["x"], norm.weight, norm.bias, given["z"].half(), 1e-5, **options), y, torch.float16)


@pytest.mark.parametrize("name", ["layer_norm_fn", "rms_norm_fn"])
def test_norms_with_a_residual(upstream, device, name):
    function = upstream(f"ops.triton.layer_norm.{name}")
    shapes = {"x": (2, 3, 8), "weight": (8,), "bias": (8,), "residual": (2, 3, 8), "rowscale": (2, 3)}
    values = {name: torch.randn(shape) for name, shape in shapes.items()}
    given, wanted = on(device, values), exact(values)
    total = wanted["x"] * wanted["rowscale"][..., None] + wanted["residual"]
    centred = total - total.mean(-1, keepdim=True) if name == "layer_norm_fn" else total
    expected = reference.rms_norm(centred, wanted["weight"], 1e-6, 8) + wanted["bias"], total
    assert_close(with_gradients(function(**given, prenorm=True), given), with_gradients(expected, wanted))
    for in_fp32, dtype in ((True, torch.float32), (False, torch.bfloat16)):
        y, total = function(given["x"].bfloat16(), given["weight"], None, prenorm=True, residual_in_fp32=in_fp32)
        assert (y.dtype, total.dtype) == (torch.bfloat16, dtype)


def test_the_norm_drops_out_only_in_training(upstream):
    norm, x = upstream("ops.triton.layer_norm.RMSNorm")(64, dropout_p=0.5), torch.ones(64)
    assert set(norm(x, x, prenorm=True)[1].tolist()) == {1, 3}
    assert set(norm.eval()(x, x, prenorm=True)[1].tolist()) == {2}


def test_what_cannot_be_obeyed_is_refused(upstream):
    values, x = renamed(scan_operands(batch=1)) | {"chunk_size": 4}, torch.ones(1, 3, 3)
    for options, message in [
        ({"return_varlen_states": True}, "expected cu_seqlens"),
        ({"seq_idx": IDS, "cu_seqlens": torch.tensor([0, 3, 11])}, "exactly at the boundaries"),
        ({"state_dtype": torch.float64}, "state_dtype is"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"initial_states": x}, "initial_states has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            upstream(SCAN)(**values | options)
    with pytest.raises(NotImplementedError, match="activation is 'relu'"):
        upstream("causal_conv1d.causal_conv1d_fn")(x, x[0], activation="relu")
    with pytest.raises(ValueError, match="expected return_final_states"):
        upstream("causal_conv1d.causal_conv1d_fn")(x, x[0], final_states_out=x[..., :2])
    with pytest.raises(NotImplementedError, match="argument x1"):
        upstream("ops.triton.layer_norm.rms_norm_fn")(x, x[0, 0], None, x1=x)
