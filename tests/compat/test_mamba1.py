"""The drop-in's Mamba-1: its functions, its layer with the forks' options, and the names from 1.x."""

import copy

import pytest
import torch
import torch.nn.functional as F

from mamba2_npu.engine import Engine
from tests.closeness import assert_close, with_gradients
from tests.ops.oracles import convolve, exact, on

INTERFACE = "ops.selective_scan_interface"


def scan(u, delta, A, B, C, D=None, z=None, delta_bias=None):
    """With softplus, as a sum over all pairs of tokens, which shares no step with the recurrence."""
    batch, width, length = u.shape

    def full(values):
        if values.dim() == 2:
            return values[None, :, :, None].expand(batch, -1, -1, length)
        values = torch.complex(values[..., ::2], values[..., 1::2]) if A.is_complex() else values
        values = values if values.dim() == 4 else values[:, None]
        return values.repeat_interleave(width // values.shape[1], 1)

    steps = F.softplus(delta if delta_bias is None else delta + delta_bias[:, None])
    between = (steps.cumsum(-1)[..., :, None] - steps.cumsum(-1)[..., None, :]).tril()
    states = (
        (between[:, :, None] * A[..., None, None]).exp().tril() * ((steps * u)[:, :, None] * full(B))[..., None, :]
    ).sum(-1)
    y = (states * full(C)).sum(2)
    y = (2 * y.real if A.is_complex() else y) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * F.silu(z), states[..., -1]


def scan_operands(B=(2, 3, 7), C=(2, 3, 7)):
    u, delta, z = torch.randn(3, 2, 4, 7)
    channels = {"D": torch.randn(4), "delta_bias": torch.randn(4), "A": -torch.rand(4, 3)}
    return {"u": u, "delta": delta, "z": z, "B": torch.randn(B), "C": torch.randn(C), **channels}


@pytest.mark.parametrize("name", ["selective_scan_fn", "selective_scan_ref"])
@pytest.mark.parametrize(
    "shapes", [((2, 3, 7),) * 2, ((2, 2, 3, 7),) * 2, ((4, 3), (2, 3, 7)), ((2, 2, 3, 7), (4, 3))], ids=str
)
def test_scan(upstream, device, name, shapes):
    values = scan_operands(*shapes)
    ours, theirs = on(device, values), exact(values)
    y, state = upstream(f"{INTERFACE}.{name}")(**ours, delta_softplus=True, return_last_state=True)
    assert y.is_contiguous()
    assert_close(with_gradients((y, state), ours), with_gradients(scan(**theirs), theirs))


def test_scan_with_a_complex_A(upstream):
    values = scan_operands((2, 3, 14), (2, 2, 3, 14)) | {"turn": torch.randn(4, 3)}

    def run(function, inputs):
        operands = dict(inputs)
        operands["A"] = torch.complex(inputs["A"], operands.pop("turn"))
        y, state = function(**operands)
        return with_gradients((y, torch.view_as_real(state)), inputs)

    def ours(**operands):
        return upstream("selective_scan_fn")(**operands, delta_softplus=True, return_last_state=True)

    assert_close(run(ours, on("cpu", values)), run(scan, exact(values)))


def test_scan_returns_the_dtype_of_u(upstream):
    values = scan_operands()
    values["u"] = values["u"].bfloat16()
    y = upstream("selective_scan_fn")(**values, delta_softplus=True)
    assert y.dtype == torch.bfloat16
    assert_close(y, scan(**exact(values))[0], torch.bfloat16)


def branch(weights, x, z, suffix="", A="A_log", backwards=False, norms=None):
    """x and z [batch, T, W] -> y [batch, T, W]. backwards: only the scan is reversed."""
    conv, x_proj, dt_proj = (f"{name}{suffix}" for name in ("conv1d", "x_proj", "dt_proj"))
    x = F.silu(convolve(x, weights[f"{conv}.weight"][:, 0], weights[f"{conv}.bias"]))
    dt, B, C = F.linear(x, weights[f"{x_proj}.weight"]).split([1, 3, 3], -1)
    dt = F.linear(dt, weights[f"{dt_proj}.weight"])
    if norms:
        B, C, dt = (F.rms_norm(each, norm.shape, norm, 0.1) for each, norm in zip((B, C, dt), norms, strict=True))
    x, dt, B, C, z = (each.mT.flip(-1) if backwards else each.mT for each in (x, dt, B, C, z))
    y = scan(x, dt, -weights[A].exp(), B, C, weights[f"D{suffix}"], z, weights[f"{dt_proj}.bias"])[0].mT
    return y.flip(1) if backwards else y


def build(upstream, **options):
    layer = upstream("Mamba")(8, d_state=3, bias=True, dt_min=0.1, dt_max=1.0, **options)
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return layer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bimamba": True},
        {"bimamba_type": "v1"},
        {"bimamba_type": "v2", "if_divide_out": True, "init_layer_scale": 0.5},
    ],
    ids=str,
)
def test_layer(upstream, device, options):
    layer, inputs = build(upstream, **options).to(device), {"u": torch.randn(2, 9, 8)}
    ours, weights = on(device, inputs) | dict(layer.named_parameters()), exact(inputs | layer.state_dict())
    x, z = F.linear(weights["u"], weights["in_proj.weight"], weights["in_proj.bias"]).chunk(2, -1)
    y = branch(weights, x, z)
    if options.get("bimamba_type") == "v1":
        y = y + branch(weights, x, z, A="A_b_log", backwards=True)
    elif options:
        y = y + branch(weights, x.flip(1), z.flip(1), "_b", "A_b_log").flip(1)
    y = F.linear(y / 2 if "if_divide_out" in options else y, weights["out_proj.weight"], weights["out_proj.bias"])
    expected = with_gradients(y * weights.get("gamma", 1), weights)
    assert_close(with_gradients(layer(ours["u"]), ours), expected)


def test_inner_functions(upstream, device):
    values = build(upstream, bimamba_type="v1").state_dict() | {"xz": torch.randn(2, 32, 9)}
    values |= {"B_norm": torch.randn(3), "C_norm": torch.randn(3), "dt_norm": torch.randn(16)}
    ours, theirs = on(device, values), exact(values)
    first = [ours[name] for name in ("xz", "conv1d.weight", "conv1d.bias", "x_proj.weight", "dt_proj.weight")]
    out, A = (ours["out_proj.weight"], ours["out_proj.bias"]), -ours["A_log"].exp()
    rest = {"D": ours["D"], "delta_bias": ours["dt_proj.bias"]}
    norms = {"b_rms_weight": ours["B_norm"], "c_rms_weight": ours["C_norm"], "dt_rms_weight": ours["dt_norm"]}
    actual = [
        upstream(f"{INTERFACE}.mamba_inner_fn_no_out_proj")(*first, A, **rest).mT,
        upstream("mamba_inner_fn")(*first, *out, A, **rest, **norms, b_c_dt_rms_eps=0.1),
        upstream(f"{INTERFACE}.bimamba_inner_fn")(*first, *out, A, -ours["A_b_log"].exp(), **rest),
    ]
    x, z = theirs["xz"].mT.chunk(2, -1)
    y, normed = branch(theirs, x, z), branch(theirs, x, z, norms=[theirs[f"{n}_norm"] for n in ("B", "C", "dt")])
    both = y + branch(theirs, x, z, A="A_b_log", backwards=True)
    expected = [y, *(F.linear(each, theirs["out_proj.weight"], theirs["out_proj.bias"]) for each in (normed, both))]
    assert_close(with_gradients(actual, ours), with_gradients(expected, theirs))


def test_inner_function_with_a_constant_B_and_a_complex_A(upstream):
    xz, taps, x_proj, dt_proj = torch.randn(2, 8, 5), torch.randn(4, 1, 2), torch.randn(7, 4), torch.randn(4, 1)
    A, B, bias = -torch.rand(4, 3, dtype=torch.complex64), torch.randn(4, 3, dtype=torch.complex64), torch.randn(6)
    y = upstream("mamba_inner_fn")(xz, taps, None, x_proj, dt_proj, torch.eye(4), None, A, B, C_proj_bias=bias)
    x = F.silu(convolve(xz[:, :4].mT, taps[:, 0], None))
    dt, C = F.linear(x, x_proj).split([1, 6], -1)
    C = (C + bias).view(2, 5, 3, 2).transpose(1, 2).reshape(2, 3, 10)
    assert_close(y, scan(x.mT, F.linear(dt, dt_proj).mT, A, B, C, z=xz[:, 4:])[0].mT)


@pytest.mark.parametrize("d_conv", [1, 4])
def test_a_cache_continues_the_sequence(upstream, device, d_conv):
    layer, u = build(upstream, layer_idx=0, d_conv=d_conv).to(device), torch.randn(2, 9, 8).to(device)
    params, outputs = upstream("utils.generation.InferenceParams")(9, 2), []
    for piece in u.split([2, 1, 5, 1], dim=1):
        with torch.set_grad_enabled(piece.shape[1] > 1):
            outputs.append(layer(piece, params))
        params.seqlen_offset += piece.shape[1]
    assert_close(torch.cat(outputs, 1), layer(u))
    assert_close(params.key_value_memory_dict[0][0], layer.in_proj(u)[:, -d_conv:, :16].mT)
    params.reset(9, 2)
    assert_close(layer(u, params), layer(u))


def test_hooks_on_the_submodules_run(upstream):
    layer, u, seen = build(upstream), torch.randn(2, 9, 8), []
    hooked = copy.deepcopy(layer)
    for name in (names := ["in_proj", "conv1d", "x_proj", "dt_proj", "out_proj"]):
        hooked.get_submodule(name).register_forward_hook(lambda *_, name=name: seen.append(name))
    assert_close(hooked(u), layer(u))
    assert seen == names


def test_first_values(upstream):
    layer = upstream("Mamba")(40, d_state=3, dt_init="constant", dt_scale=2.0, dtype=torch.bfloat16)
    assert layer.A_log.dtype == layer.D.dtype == torch.float32 and layer.dt_proj.weight.shape == (80, 3)
    assert_close(
        [layer.A_log.exp()[5], layer.dt_proj.weight[0, 0]],
        [torch.arange(1, 4), torch.tensor(2 / 3**0.5)],
        torch.bfloat16,
    )
    steps = F.softplus(layer.dt_proj.bias.float())
    assert 0.0009 < steps.min() < 0.003 and 0.03 < steps.max() < 0.11


def test_a_language_model_has_mamba1_layers_by_default(upstream):
    config = upstream("models.config_mamba.MambaConfig")(d_model=16, n_layer=2, vocab_size=24)
    model = upstream("MambaLMHeadModel")(config)
    assert (
        type(model.backbone.layers[0].mixer) is upstream("Mamba") and model.backbone.layers[0].mixer.dt_proj.bias.all()
    )
    ids = model.generate(torch.tensor([[5, 17, 3]]), max_length=8)
    assert torch.equal(ids[:, 3:], model(ids).logits.argmax(-1)[:, 2:-1])
    with pytest.raises(ValueError, match="Mamba in place of Mamba2"):
        Engine(model)


def test_names_from_1x(upstream):
    block = upstream("modules.mamba_simple.Block")(8, upstream("Mamba"), upstream("ops.triton.layernorm.RMSNorm"), True)
    created = upstream("models.mixer_seq_simple.create_block")(8, ssm_cfg=None, rms_norm=True)
    created.load_state_dict(block.state_dict())
    u = torch.randn(2, 5, 8)
    assert_close([block(u), created(u)], [(block.mixer(block.norm(u)), u)] * 2)
    assert len(upstream("models.mixer_seq_simple.MixerModel")(d_model=8, n_layer=2, vocab_size=5).layers) == 2


def test_bad_input_is_refused(upstream):
    layer, values = build(upstream, bimamba=True), scan_operands(B=(2, 3, 3, 7))
    with pytest.raises(ValueError, match="bidirectional Mamba was given a cache"):
        layer.step(torch.ones(1, 1, 8), *layer.allocate_inference_cache(1, 1))
    with pytest.raises(ValueError, match="bimamba_type is 'v3'"):
        build(upstream, bimamba_type="v3")
    with pytest.raises(ValueError, match="B has 3 groups; expected a divisor of the 4 channels"):
        upstream("selective_scan_fn")(**values)
    with pytest.raises(ValueError, match=r"C has shape \[2, 7, 3\]; expected \[2, 3, 7\]"):
        upstream("selective_scan_fn")(**scan_operands(C=(2, 7, 3)))
