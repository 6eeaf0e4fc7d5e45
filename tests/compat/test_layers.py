"""Upstream's layers: their values, and their caches' layouts and updates in place."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mamba2_npu import Mamba2State
from mamba2_npu.nn import reference
from tests.closeness import assert_close, with_gradients
from tests.ops.oracles import convolve

SIZES = {"d_model": 8, "d_state": 3, "headdim": 4, "layer_idx": 0, "dt_min": 0.1, "dt_max": 0.5}
VARIANTS = [{}, {"d_ssm": 8, "D_has_hdim": True, "rmsnorm": False, "d_conv": 2}, {"ngroups": 2, "dt_limit": (0.2, 0.3)}]


@pytest.fixture
def params(upstream):
    return upstream("utils.generation.InferenceParams")(max_seqlen=16, max_batch_size=2)


def in_turns(layer, x, params, lengths):
    outputs = []
    for tokens in x.split(lengths, dim=1):
        outputs.append(layer(tokens, inference_params=params))
        params.seqlen_offset += tokens.shape[1]
    return torch.cat(outputs, dim=1)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_mamba2_forward_and_backward(upstream, device, options):
    layer, x = upstream("Mamba2")(**SIZES, **options).to(device), torch.randn(2, 9, 8, device=device)
    ids, parameters = torch.tensor([[0] * 9, [0] * 4 + [1] * 3 + [-1] * 2]), list(layer.parameters())
    expected = reference.forward(layer, x, attention_mask=ids >= 0, seq_idx=ids)[0]
    actual = layer(x.flatten(0, 1), seqlen=9, seq_idx=ids.to(device)).view(x.shape)
    assert_close(with_gradients(actual, parameters), with_gradients(expected, parameters))


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("batch", [1, 2])
def test_mamba2_with_a_cache(upstream, device, params, options, batch):
    layer, x = upstream("Mamba2")(**SIZES, **options).to(device), torch.randn(batch, 9, 8, device=device)
    y, final = reference.forward(layer, x)
    inputs = layer.in_proj(x)[:, -layer.d_conv :, -layer.nheads - layer.conv1d.in_channels : -layer.nheads].mT
    for lengths in ([2, 1, 5, 1], [9], [1, 6, 2]):  # each run also has to forget the one before
        params.reset(16, batch)
        assert_close(in_turns(layer, x, params, lengths), y)
        assert_close(params.key_value_memory_dict[0], (inputs, final.ssm))


def test_mamba2_trains_while_it_fills_a_cache(upstream, params):
    layer, x = upstream("Mamba2")(**SIZES), torch.randn(2, 5, 8, requires_grad=True)
    assert_close(with_gradients(layer(x, inference_params=params), x), with_gradients(layer(x), x))


def test_mamba2_steps_a_cache_of_its_weights_dtype_in_place(upstream, device):
    layer = upstream("Mamba2")(**SIZES, dtype=torch.bfloat16).to(device)
    x, (conv, ssm) = torch.randn(2, 6, 8, device=device).bfloat16(), layer.allocate_inference_cache(2, 6)
    assert (conv.shape, conv.stride(1), ssm.shape) == ((2, 22, 4), 1, (2, 4, 4, 3))
    assert (conv.dtype, ssm.dtype, layer.D.dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    steps = [layer.step(token, conv, ssm) for token in x.split(1, dim=1)]
    assert steps[-1][1] is conv and steps[-1][2] is ssm
    y, final = reference.forward(layer, x)
    assert_close((torch.cat([step[0] for step in steps], dim=1), ssm), (y, final.ssm), torch.bfloat16)


def test_mamba2_decodes_each_packed_document(upstream, device, params):
    layer, x = upstream("Mamba2")(**SIZES).to(device), torch.randn(1, 9, 8, device=device)
    tokens, bounds = torch.randn(2, 1, 8, device=device), torch.tensor([0, 2, 9], device=device)
    documents = zip(x.split([2, 7], dim=1), tokens[:, None], strict=True)
    first, second = (reference.forward(layer, torch.cat(each, dim=1))[0] for each in documents)
    for cache in (None, params):
        assert_close(layer(x, cu_seqlens=bounds, inference_params=cache), torch.cat([first[:, :-1], second[:, :-1]], 1))
    params.seqlen_offset = 9
    assert_close(layer(tokens, inference_params=params), torch.cat([first[:, -1:], second[:, -1:]]))


@pytest.mark.parametrize("kind", ["Mamba2", "Mamba3"])
def test_cu_seqlens_may_leave_out_the_padding_that_seq_idx_marks(upstream, params, kind):
    layer, x = upstream(kind)(**SIZES | {"d_state": 4}), torch.randn(1, 9, 8)
    ids, bounds = torch.tensor([[0] * 2 + [1] * 4 + [-1] * 3]), torch.tensor([0, 2, 6, 6])
    expected = F.pad(layer(x[:, :6], cu_seqlens=bounds, inference_params=params), (0, 0, 0, 3))
    states = params.key_value_memory_dict.pop(0)
    for cache in (None, params):
        assert_close(layer(x, seq_idx=ids, cu_seqlens=bounds, inference_params=cache), expected)
    assert_close(list(params.key_value_memory_dict[0]), list(states))
    with pytest.raises(ValueError, match="boundaries that rise from 0 to 9"):
        layer(x, cu_seqlens=bounds)


@pytest.mark.parametrize("learned", [False, True])
def test_mamba2_simple(upstream, device, learned):
    layer = upstream("modules.mamba2_simple.Mamba2Simple")(**SIZES, ngroups=2, learnable_init_states=learned).to(device)
    assert set(layer.state_dict()) - set(upstream("Mamba2")(**SIZES).state_dict()) == (
        {"init_states"} if learned else set()
    )
    x, state, parameters = torch.randn(2, 9, 8, device=device), layer.init_state(2), list(layer.parameters())
    ids = torch.tensor([[0] * 4 + [1] * 5, [2] * 9])
    if learned:  # only the document with id 0 starts from it
        state = Mamba2State(state.conv, torch.stack([nn.init.normal_(layer.init_states), state.ssm[1]]))
    expected = reference.forward(layer, x, seq_idx=ids, state=state)[0]
    assert_close(with_gradients(layer(x, ids.to(device)), parameters), with_gradients(expected, parameters))


def attend(layer, x):
    """A head at a time, with the rotation as a product of complex numbers."""
    qkv, value, gate = layer.in_proj(x).double().split([32, layer.mlp_dim // 2, layer.mlp_dim // 2], dim=-1)
    if layer.d_conv:
        qkv = convolve(qkv, layer.conv1d.weight[:, 0].double(), layer.conv1d.bias.double())
    heads, length, pairs = list(qkv.split(4, dim=-1)), x.shape[1], layer.rotary_emb_dim // 2
    for index in range(6):
        heads[index] = head = heads[index].clone()
        for pair in range(pairs):
            i, j = (2 * pair, 2 * pair + 1) if layer.rotary_emb_interleaved else (pair, pair + pairs)
            angle = torch.arange(length).double() * layer.rotary_emb_base ** (-pair / pairs)
            turned = torch.complex(head[..., i].clone(), head[..., j].clone()) * (1j * angle).exp()
            head[..., i], head[..., j] = turned.real, turned.imag
    ban = torch.full((length, length), -torch.inf if layer.causal else 0).triu(1)
    scale = layer.softmax_scale or 0.5
    mixed = [(heads[h] @ heads[4 + h // 2].mT * scale + ban).softmax(-1) @ heads[6 + h // 2] for h in range(4)]
    return layer.out_proj(torch.cat([*mixed, value * F.silu(gate)], dim=-1).float())


@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 2.0},
        {"causal": True, "rotary_emb_dim": 4, "rotary_emb_base": 7.0, "d_conv": 4},
        {"causal": True, "rotary_emb_dim": 4, "rotary_emb_interleaved": True, "mlp_dim": 3},
        {"causal": True, "rotary_emb_dim": 2},
    ],
    ids=str,
)
def test_attention(upstream, params, options):
    layer, x = upstream("modules.mha.MHA")(16, 4, 2, layer_idx=0, **options), torch.randn(2, 9, 16)
    parameters = list(layer.parameters())
    assert_close(with_gradients(layer(x), parameters), with_gradients(attend(layer, x), parameters))
    if layer.causal:
        assert_close(in_turns(layer, x, params, [2, 1, 5, 1]), layer(x))
        with pytest.raises(ValueError, match="18 tokens; expected at most max_seqlen = 16"):
            layer(x, params)


@pytest.mark.parametrize("kind", ["attention", "Mamba2"])
def test_rows_that_were_filled_apart_decode_together(upstream, device, params, kind):
    if kind == "Mamba2":
        layer = upstream("Mamba2")(**SIZES).to(device)
    else:
        layer = upstream("modules.mha.MHA")(8, 2, causal=True, layer_idx=0, d_conv=3, rotary_emb_dim=4).to(device)
    rows = [torch.randn(1, length, 8, device=device) for length in (3, 7)]
    params.key_value_memory_dict[0] = layer.allocate_inference_cache(3, 16)
    for params.batch_size_offset, row in enumerate(rows, 1):
        layer(row[:, :-1], inference_params=params)
    params.batch_size_offset, params.seqlen_offset = 1, 6
    params.lengths_per_sample = torch.tensor([2, 6], dtype=torch.int32, device=device)
    y = layer(torch.cat([row[:, -1:] for row in rows]), inference_params=params)
    assert_close(y, torch.cat([layer(row)[:, -1:] for row in rows]))


def test_misuse_is_named(upstream, params):
    Mamba2, x = upstream("Mamba2"), torch.randn(2, 3, 8)
    with pytest.raises(NotImplementedError, match="argument process_group"):
        Mamba2(**SIZES, process_group=object())
    with pytest.raises(ValueError, match="layer_idx is None"):
        Mamba2(8, headdim=4)(x, inference_params=params)
    layer = Mamba2(**SIZES)
    with pytest.raises(ValueError, match="hidden_states has shape"):
        layer.step(x, *layer.allocate_inference_cache(2, 3))
    layer(x[:1], inference_params=params)
    with pytest.raises(ValueError, match="has 1 rows; expected at least 2"):
        layer(x, inference_params=params)
