"""Mamba-3, against its recurrence in fp64, a token at a time."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.closeness import assert_close, assert_identical, with_gradients
from tests.compat.test_layers import in_turns
from tests.hf.tiny import scramble
from tests.ops.oracles import exact, on

SISO = "ops.triton.mamba3.mamba3_siso_combined.mamba3_siso_combined"
MIMO = "ops.tilelang.mamba3.mamba3_mimo.mamba3_mimo"
SIZES = {"d_model": 8, "d_state": 8, "headdim": 4, "layer_idx": 0, "dt_min": 0.1, "dt_max": 0.5, "chunk_size": 4}
VARIANTS = [
    {"ngroups": 2},
    {"rope_fraction": 1.0, "is_outproj_norm": True},
    {"is_mimo": True, "mimo_rank": 3, "ngroups": 2, "A_floor": 0.8},
    {"is_mimo": True, "mimo_rank": 2, "rope_fraction": 1.0, "is_outproj_norm": True},
]


def turned(values, theta, neighbours):
    """values [batch, R, H, N], as complex numbers, times exp(i * theta [batch, H, S])."""
    pairs, result = torch.arange(theta.shape[-1]), values.clone()
    i, j = (2 * pairs, 2 * pairs + 1) if neighbours else (pairs, pairs + values.shape[-1] // 2)
    product = torch.complex(values[..., i], values[..., j]) * (1j * theta[:, None]).exp()
    result[..., i], result[..., j] = product.real, product.imag
    return result


def recur(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, MIMO_V=None, states=None):
    """`mamba3_mimo`'s operands -> y [batch, T, R, H, P] and the four states."""
    (batch, length, rank, groups, d_state), (heads, headdim) = Q.shape, V.shape[2:]
    shapes = [(heads, Angles.shape[3]), (heads, headdim, d_state), (rank, heads, d_state), (heads, headdim)]
    theta, S, last_k, last_x = states or [V.new_zeros(batch, *shape) for shape in shapes]
    scale, outputs = 1 if MIMO_V is None else MIMO_V.transpose(0, 1), []
    for t in range(length):
        theta = theta + math.pi * Angles[:, t].tanh() * DT[..., t, None]
        q, k = (
            turned(each[:, t].repeat_interleave(heads // groups, 2) + bias.transpose(0, 1), theta, MIMO_V is None)
            for each, bias in ((Q, Q_bias), (K, K_bias))
        )
        decay, dt, trap = (each[..., t, None, None] for each in (ADT.exp(), DT, Trap.sigmoid()))
        before, now = (
            torch.einsum("brhp,brhn->bhpn", x[:, None] * scale, key) for x, key in ((last_x, last_k), (V[:, t], k))
        )
        S, last_k, last_x = decay * (S + (1 - trap) * dt * before) + trap * dt * now, k, V[:, t]
        outputs.append(torch.einsum("bhpn,brhn->brhp", S, q) + D[:, None] * V[:, t, None] * scale)
    return torch.stack(outputs, 1), [theta % (2 * math.pi), S, last_k, last_x]


def normed(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def layer_forward(layer, u):
    weights = {name: value.cpu().double() for name, value in layer.named_parameters()}
    heads, keys = layer.nheads, (layer.mimo_rank, layer.num_bc_heads, layer.d_state)
    widths = [16, 16, math.prod(keys), math.prod(keys), heads, heads, heads, layer.num_rope_angles]
    z, x, B, C, dt, a, trap, angles = F.linear(u.cpu().double(), weights["in_proj.weight"]).split(widths, -1)
    dt, A = F.softplus(dt + weights["dt_bias"]), -(a.relu() + 1 / (1 + (-a).relu())).clamp(min=layer.A_floor)
    y, states = recur(
        normed(C.unflatten(-1, keys), weights["C_norm.weight"]),
        normed(B.unflatten(-1, keys), weights["B_norm.weight"]),
        *(x.unflatten(-1, (heads, 4)), (A * dt).mT, dt.mT, trap.mT, weights["C_bias"], weights["B_bias"]),
        *(angles[:, :, None].expand(-1, -1, heads, -1), weights["D"], weights.get("mimo_x")),
    )
    if layer.is_outproj_norm:
        y = normed(y, weights["norm.weight"].view(heads, 4))
    mimo_z, mimo_o = (weights[name].transpose(0, 1) if layer.is_mimo else 1 for name in ("mimo_z", "mimo_o"))
    y = (y * F.silu(z.unflatten(-1, (heads, 4))[:, :, None] * mimo_z) * mimo_o).sum(2)
    return F.linear(y.flatten(2), weights["out_proj.weight"]), states


@pytest.fixture(params=VARIANTS, ids=str)
def layer(request, upstream, device):
    layer = upstream("Mamba3")(**SIZES, **request.param)
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return layer.to(device)


@pytest.fixture
def params(upstream):
    return upstream("utils.generation.InferenceParams")(max_seqlen=16, max_batch_size=2)


@pytest.mark.parametrize("segment", [512, 4])
def test_forward_and_backward_of_packed_documents(layer, device, monkeypatch, segment):
    monkeypatch.setattr("mamba2_npu.compat.mamba3_scan._SEGMENT", segment)
    x, parameters = torch.randn(2, 11, 8, device=device), list(layer.parameters())
    ids = torch.tensor([[0] * 11, [0] * 4 + [1] * 1 + [2] * 4 + [-1] * 2], device=device)
    documents = [layer_forward(layer, each)[0] for each in x[1:].split([4, 1, 4, 2], dim=1)]
    expected = torch.cat([layer_forward(layer, x[:1])[0], F.pad(torch.cat(documents[:3], dim=1), (0, 0, 0, 2))])
    assert_close(with_gradients(layer(x, seq_idx=ids), parameters), with_gradients(expected, parameters), times=2)


def test_the_cache_and_the_step(layer, device, params):
    x = torch.randn(2, 9, 8, device=device)
    y, states = layer_forward(layer, x)
    for lengths in ([2, 1, 5, 1], [9]):  # the second run also has to forget the first
        params.reset(16, 2)
        assert_close([in_turns(layer, x, params, lengths), *params.key_value_memory_dict[0]], [y, *states])
    cache = layer.allocate_inference_cache(2, 9)
    steps = [layer.step(token, *cache) for token in x.unbind(1)]
    assert all(returned is given for returned, given in zip(steps[-1][1:], cache, strict=True))
    assert_close([torch.stack([step[0] for step in steps], dim=1), *cache], [y, *states])


def test_each_packed_document_gets_a_cache(layer, device, params):
    x, bounds = torch.randn(1, 9, 8, device=device), torch.tensor([0, 2, 9], device=device)
    (first, early), (second, late) = (layer_forward(layer, each) for each in x.split([2, 7], dim=1))
    for cache in (None, params):
        assert_close(layer(x, cu_seqlens=bounds, inference_params=cache), torch.cat([first, second], dim=1))
    assert_close(list(params.key_value_memory_dict[0]), [torch.cat(each) for each in zip(early, late, strict=True)])
    layer(x, seq_idx=torch.tensor([[0] * 2 + [1] * 7], device=device), inference_params=params)
    assert_close([each[:1] for each in params.key_value_memory_dict[0]], late)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(upstream, device, dtype):
    layer = upstream("Mamba3")(**SIZES, is_mimo=True, device=device, dtype=dtype)
    x, parameters = torch.randn(2, 9, 8, device=device).to(dtype), list(layer.parameters())
    assert (layer(x).dtype, layer.dt_bias.dtype) == (dtype, torch.float32)
    assert [each.dtype for each in layer.allocate_inference_cache(1, 9)] == [torch.float32] * 2 + [dtype] * 2
    assert_close(with_gradients(layer(x), parameters), with_gradients(layer_forward(layer, x)[0], parameters), dtype)
    with torch.autocast(torch.device(device).type, dtype):
        assert_close(layer.float()(x.float()), layer_forward(layer, x)[0], dtype)


def operands(batch, rank):
    (Q, K), (V, Z) = torch.randn(2, batch, 9, rank, 2, 8), torch.randn(2, batch, 9, 4, 3)
    (ADT, DT, Trap), (Q_bias, K_bias) = torch.rand(3, batch, 4, 9), torch.randn(2, 4, rank, 8)
    steps = {"ADT": -0.1 - ADT, "DT": DT, "Trap": Trap, "Angles": torch.randn(batch, 9, 4, 2)}
    return {"Q": Q, "K": K, "V": V, "Z": Z, "Q_bias": Q_bias, "K_bias": K_bias, "D": torch.randn(4), **steps}


def without_rank(values):
    return values | {name: values[name].squeeze(2 if len(name) == 1 else 1) for name in ("Q", "K", "Q_bias", "K_bias")}


def test_the_siso_functions_continue_states(upstream, device):
    values = operands(2, 1)
    states = dict(enumerate(torch.randn(2, *shape) for shape in [(4, 2), (4, 3, 8), (4, 8), (4, 3)]))
    given, wanted, ours, theirs = on(device, values), exact(values), on(device, states), exact(states)
    actual = upstream(SISO)(**without_rank(given), Input_States=tuple(ours.values()), return_final_states=True)
    y, final = recur(
        **{name: value for name, value in wanted.items() if name != "Z"},
        states=[theirs[0], theirs[1], theirs[2][:, None], theirs[3]],
    )
    expected = [y[:, :, 0] * F.silu(wanted["Z"]), final[0], final[1], final[2][:, 0], final[3]]
    assert_close(with_gradients(actual, (given, ours)), with_gradients(expected, (wanted, theirs)))

    time_axes = {"Q": 1, "K": 1, "V": 1, "Z": 1, "Angles": 1, "ADT": 2, "DT": 2, "Trap": 2}
    state, given = tuple(ours.values()), without_rank(given)
    for t in range(9):
        token = given | {name: given[name].select(axis, t) for name, axis in time_axes.items()}
        y, state = upstream("ops.triton.mamba3.mamba3_siso_step.mamba3_siso_step")(**token, Input_States=state)
    assert_close([y, *state], [expected[0][:, -1], *expected[1:]])


@pytest.mark.parametrize("fused_norm", [False, True])
def test_the_mimo_function(upstream, device, fused_norm):
    values = operands(2, 3) | dict(zip(("MIMO_V", "MIMO_Z", "MIMO_Out"), torch.randn(3, 4, 3, 3), strict=True))
    values |= {"outproj_norm_weight": torch.randn(4, 3)} if fused_norm else {}
    given, wanted = on(device, values), exact(values)
    options = {"chunk_size": 2, "rotary_dim_divisor": 4, "dtype": torch.float32}
    scanned = {name: value for name, value in wanted.items() if name not in ("Z", "MIMO_Z", "MIMO_Out")}
    weight = scanned.pop("outproj_norm_weight", None)
    ranks, states = recur(**scanned)
    y = (normed(ranks, weight) if fused_norm else ranks) * wanted["MIMO_Out"].transpose(0, 1)
    y = (y * F.silu(wanted["Z"][:, :, None] * wanted["MIMO_Z"].transpose(0, 1))).sum(2)
    actual = upstream(MIMO)(**given, **options, return_state=True, fuse_pregate_headwise_rms_norm=fused_norm)
    assert_close(with_gradients(actual, given), with_gradients([y, *states], wanted))
    assert_close(upstream(MIMO)(**given | dict.fromkeys(["Z", "MIMO_Out", "outproj_norm_weight"]), **options), ranks)


@pytest.mark.parametrize("log_decay", [0.0, -1e4])
def test_no_decay_and_total_decay(upstream, device, log_decay):
    values = operands(1, 1) | {"ADT": torch.full((1, 4, 9), log_decay)}
    del values["Z"]
    given = on(device, values)
    y, *gradients = with_gradients(upstream(SISO)(**without_rank(given)), given)
    assert_close(y, recur(**exact(values))[0][:, :, 0])
    assert all(each.isfinite().all() for each in gradients)


def test_a_language_model_saves_loads_and_generates(upstream, tmp_path):
    mixer = {"layer": "Mamba3", "d_state": 8, "headdim": 8, "is_mimo": True}
    config = upstream("models.config_mamba.MambaConfig")(16, 16, 2, 64, mixer)
    model, ids = scramble(upstream("MambaLMHeadModel")(config)), torch.randint(64, (2, 9))
    model.save_pretrained(tmp_path)
    loaded = upstream("MambaLMHeadModel").from_pretrained(tmp_path)
    assert_identical(loaded(ids).logits, model(ids).logits)
    output = loaded.generate(ids[:, :4], 9, teacher_outputs=ids, output_scores=True, return_dict_in_generate=True)
    assert_close(torch.stack(output.scores, dim=1), model(ids).logits[:, 3:-1])


def test_misuse_is_named(upstream):
    Mamba3, values = upstream("Mamba3"), without_rank(operands(1, 1))
    for name, value in {"headdim": 5, "ngroups": 3, "rope_fraction": 0.3, "d_state": 7}.items():
        with pytest.raises(ValueError, match=f"{name} is {value}"):
            Mamba3(**SIZES | {name: value})
    with pytest.raises(TypeError, match="unexpected keyword argument 'use_rope'"):
        Mamba3(**SIZES, use_rope=False)
    with pytest.warns(UserWarning, match="no use of dropout, here"):
        layer = Mamba3(**SIZES, dropout=0.1, use_tilelang=True)
    with pytest.raises(ValueError, match="the angle state has shape"):
        layer.step(torch.randn(2, 8), *layer.allocate_inference_cache(3, 9))
    with pytest.raises(ValueError, match="ADT has"):
        upstream(SISO)(**values | {"ADT": -values["ADT"]})
    with pytest.raises(ValueError, match="DT has shape"):
        upstream(SISO)(**values | {"DT": values["DT"].mT})
