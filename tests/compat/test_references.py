"""Upstream's reference functions and the stages of its scan, against their definitions in fp64."""

import pytest
import torch
import torch.nn.functional as F

from tests.closeness import assert_close, with_gradients
from tests.ops.oracles import convolve, exact, on, recur, scan_operands

CONV = "causal_conv1d.causal_conv1d_interface."


@pytest.mark.parametrize("is_ring", [False, True])
def test_the_convolutions_have_gradients_through_their_states(upstream, is_ring):
    values = {"x": torch.randn(2, 4, 9), "weight": torch.randn(4, 3), "bias": torch.randn(4)}
    given, wanted = on("cpu", values), exact(values)
    expected = with_gradients(F.silu(convolve(wanted["x"].mT, wanted["weight"], wanted["bias"])).mT, wanted)
    assert_close(with_gradients(upstream(CONV + "causal_conv1d_ref")(**given, activation="silu"), given), expected)
    state, outputs = torch.zeros(2, 4, 5), []
    for start, end in ((0, 1), (1, 7), (7, 9)):
        seen = torch.tensor([start, start + 3]) if is_ring else None
        tokens = given["x"][..., start:end].squeeze(2)
        y = upstream(CONV + "causal_conv1d_update_ref")(tokens, state, given["weight"], given["bias"], "silu", seen)
        outputs.append(y.reshape(2, 4, -1))
    assert_close(with_gradients(torch.cat(outputs, dim=2), given), expected)
    assert_close(state[0], values["x"][0, :, 4:].roll(4 if is_ring else 0, 1))


def test_the_state_update_has_gradients_through_its_state(upstream):
    values = scan_operands(length=3)
    given, wanted = on("cpu", values), exact(values)
    update, state = upstream("ops.triton.selective_state_update.selective_state_update_ref"), given["state"].clone()
    A, bias, outputs = given["A"][:, None, None].expand(4, 3, 5), given["dt_bias"][:, None].expand(4, 3), []
    for x, dt, B, C, z in zip(*(given[name].unbind(1) for name in ("x", "dt", "B", "C", "z")), strict=True):
        operands = x, dt[..., None].expand_as(x), A, B, C, given["D"], z, bias
        before = state.detach().clone()
        outputs.append(update(state, *operands, True))
    assert_close(with_gradients((torch.stack(outputs, 1), state), given), with_gradients(recur(**wanted), wanted))
    one_head = (each[:, 0] if len(each) == 2 else each[0] for each in (before, *operands))
    assert_close(update(*one_head, True), outputs[-1][:, 0])


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_the_norms(upstream, kind):
    (x, residual, z), (weight, bias), kept = torch.randn(3, 2, 8), torch.randn(2, 8), torch.rand(2, 8) > 0.5
    total = x * kept * 2 + residual
    expected = (F.layer_norm if kind == "layer" else F.rms_norm)(total.double(), [8], eps=1e-6) * weight + bias
    norm = upstream(f"ops.triton.layer_norm.{kind}_norm_ref")
    assert_close(norm(x, weight, bias, residual, dropout_p=0.5, dropout_mask=kept, prenorm=True), (expected, total))
    halves = norm(x.half(), weight, bias, residual.half(), prenorm=True, upcast=True)
    assert [each.dtype for each in halves] == [torch.float16, torch.float32]
    linear = upstream("ops.triton.layer_norm.layer_norm_linear_fn")
    assert_close(linear(total, weight, bias, z, None, is_rms_norm=kind == "rms"), expected @ z.double().T)
    gated = upstream("ops.triton.layernorm_gated.rms_norm_ref")(x, weight, None, z)
    assert_close(gated, F.rms_norm(x.double(), [8], eps=1e-6) * weight * F.silu(z))
    assert_close(upstream("ops.triton.k_activations.swiglu")(torch.cat([z, x], 1)), F.silu(z) * x)


@pytest.mark.parametrize("suffix", ["", "_ref"])
def test_the_stages_make_up_the_scan(upstream, suffix):
    values = scan_operands()
    given, wanted = on("cpu", values), exact(values)
    x, B = given["x"], given["B"]
    dt = F.pad(F.softplus(given["dt"] + given["dt_bias"]).mT, (0, 1)).unflatten(2, (3, 4))
    sums = (dt * given["A"][:, None, None]).cumsum(3)
    own = upstream(f"ops.triton.ssd_chunk_state.chunk_state{suffix}")(B, x, dt, sums)
    passing = upstream(f"ops.triton.ssd_state_passing.state_passing{suffix}")
    entering, final = passing(own.flatten(3), sums[..., -1], given["state"].flatten(2))
    scan = upstream(f"ops.triton.ssd_chunk_scan.chunk_scan{suffix}")
    y = scan(B, given["C"], x, dt, sums, entering.unflatten(3, (3, 5)), given["D"], given["z"])
    assert_close(with_gradients((y, final.unflatten(2, (3, 5))), given), with_gradients(recur(**wanted), wanted))


def test_the_minimal_scan(upstream):
    values = {name: value for name, value in scan_operands().items() if name not in ("z", "D", "dt_bias")}
    x, B, C, dt = values["x"], values["B"], values["C"], F.softplus(values["dt"])
    minimal = upstream("modules.ssd_minimal.ssd_minimal_discrete")
    assert_close(
        minimal(x * dt[..., None], dt * values["A"], B, C, 4, values["state"][:, None]), recur(**exact(values))
    )
    sums = upstream("modules.ssd_minimal.segsum")(torch.tensor([1.0, 2.0, 4.0]))
    assert sums.tolist() == [[0, -torch.inf, -torch.inf], [2, 0, -torch.inf], [6, 4, 0]]


def test_the_whole_scans(upstream):
    values = {name: value for name, value in scan_operands().items() if name != "state"}
    y = upstream("ops.triton.ssd_combined.ssd_chunk_scan_combined_ref")(**values, chunk_size=4, dt_softplus=True)
    assert_close(y, recur(**exact(values))[0])
    assert_close(upstream("ops.triton.ssd_combined.ssd_selective_scan")(**values, dt_softplus=True), y)
    xBC, weight = torch.randn(2, 11, 32), torch.randn(32, 4)
    x, B, C = F.silu(convolve(xBC, weight, None)).split([12, 10, 10], dim=2)
    values |= {"x": x.unflatten(2, (4, 3)), "B": B.unflatten(2, (2, 5)), "C": C.unflatten(2, (2, 5))}
    others = values["dt"], values["A"], 4, values["D"], values["z"].flatten(2), values["dt_bias"], True, (0.8, 1.0)
    y = upstream("ops.triton.ssd_combined.mamba_conv1d_scan_ref")(xBC, weight, None, *others, ngroups=2)
    assert_close(y, recur(**exact(values), dt_limit=(0.8, 1.0))[0].flatten(2))
    layer, u = upstream("Mamba2")(8, 3, headdim=4, dt_limit=(0.02, 0.03)), torch.randn(2, 9, 8)
    weights = layer.conv1d.weight[:, 0], layer.conv1d.bias, layer.dt_bias, -layer.A_log.exp(), layer.D
    options = 4, layer.dt_limit, "silu", layer.norm.weight, 1e-5, layer.out_proj.weight, None, 4, 1, False
    fused = upstream("ops.triton.ssd_combined.mamba_split_conv1d_scan_ref")
    assert_close(fused(layer.in_proj(u), *weights, *options), layer(u))
