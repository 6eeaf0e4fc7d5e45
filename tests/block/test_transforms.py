"""`torch.func`, higher derivatives, tracing and counting, against the recurrence in plain torch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from mamba2_npu import ops
from mamba2_npu.nn import reference
from tests.block.blocks import make_block, make_input, make_state
from tests.closeness import assert_close
from tests.hf.tiny import tiny_model, tokens
from tests.ops import samples

MASK = torch.tensor([[1, 0, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0]])
IDS = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [3, 3, 3, 3, 3, 4, 4]])


@pytest.fixture
def case(target):
    """The block and the recurrence as functions of x, and an x."""
    block = make_block(target, d_model=8, headdim=4, d_state=3, ngroups=2, chunk_size=3, bias=True)
    x, state = make_input(block, 2, 7).detach(), make_state(block, 2).detach()
    mask, ids = MASK.to(x.device), IDS.to(x.device)
    return (
        (lambda x: block(x, mask, ids, state=state)[0]),
        (lambda x: reference.forward(block, x, MASK, IDS, state)[0]),
        x,
    )


def with_dual(function, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def hessian_vector(function, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return gradient, torch.autograd.grad((gradient * x.detach().cos()).sum(), x)


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "forward_ad": with_dual,
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, x.cos()])),
    "vmap(grad)": lambda f, x: func.vmap(func.grad(lambda x: f(x).square().sum()))(torch.stack([x, x.cos()])),
    "jacfwd": lambda f, x: func.jacfwd(lambda scale: f(x * scale))(x[0, 0]),
    "jacrev": lambda f, x: func.jacrev(lambda x: f(x)[:, -2])(x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(lambda x: f(x)[:, -2], x, vectorize=True),
    "double backward": hessian_vector,
    "jvp(grad)": lambda f, x: func.jvp(func.grad(lambda x: f(x).square().sum()), (x,), (x.cos(),)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(case, name):
    ours, exact, x = case
    assert_close(TRANSFORMS[name](ours, x), TRANSFORMS[name](exact, x), times=5)


def test_forward_mode_over_a_backward(case):
    ours, _, x = case
    y = ours(x.requires_grad_())

    def backward(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    dy, tangent = y.detach().cos(), y.detach().sin()
    assert_close(func.jvp(backward, (dy,), (tangent,)), (backward(dy), backward(tangent)), times=5)  # it is linear


@pytest.mark.parametrize("name", samples.SMALL)
def test_each_op_s_second_derivatives(target, name):
    sample = samples.SMALL[name]()
    inputs = sample.inputs(target.device, torch.float32)
    exact = {key: value.detach().cpu().double().requires_grad_() for key, value in inputs.items()}

    def second(outputs, inputs):
        total = sum(output.sin().sum() for output in (outputs if isinstance(outputs, tuple) else [outputs]))
        first = torch.autograd.grad(total, inputs, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs, materialize_grads=True)

    expected = second(sample.reference(**exact, **sample.options), [*exact.values()])
    assert_close(second(sample.call(target, inputs), [*inputs.values()]), expected, times=10)


@pytest.mark.parametrize("skip_logits", [False, True])
def test_per_sample_gradients_of_the_language_model(skip_logits):
    model, ids = tiny_model(), tokens(2, 7)
    parameters = dict(model.named_parameters())

    def loss(parameters, ids, mask):
        options = {"labels": ids[None], "skip_logits": skip_logits}
        return func.functional_call(model, parameters, (ids[None], mask[None]), options).loss

    batched = func.vmap(func.grad(loss), in_dims=(None, 0, 0))(parameters, ids, MASK)
    for row in range(2):
        expected = torch.autograd.grad(loss(parameters, ids[row], MASK[row]), [*parameters.values()])
        assert_close([gradient[row] for gradient in batched.values()], expected, times=5)


@torch.no_grad()
def test_a_decode_step_of_the_model_has_a_tangent_and_a_step_in_place_refuses():
    model = tiny_model()
    cache, embeds = model(tokens(1, 4)).cache, torch.randn(1, 1, 16)

    def logits(embeds):
        return model(inputs_embeds=embeds, cache=cache.copy()).logits

    with torch.enable_grad():
        expected = torch.autograd.functional.jvp(logits, embeds, embeds.cos())[1]
    assert_close(func.jvp(logits, (embeds,), (embeds.cos(),))[1], expected, times=5)
    block = model.backbone.layers[0].mixer
    with pytest.raises(RuntimeError, match="no derivative"):
        func.jvp(lambda x: block.step(x, block.init_state(1)), (embeds[0],), (embeds[0],))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_holds_for_other_inputs_and_needs_only_torch(target):
    block = make_block(target).requires_grad_(False)

    def forward(x, mask, ids, conv, ssm):
        y, state = block(x, mask, ids, state=(conv, ssm))
        return y, *state

    def example(batch, length, masked):
        mask, ids = torch.rand(batch, length) >= masked, samples.random_documents(batch, length) * bool(masked)
        return tuple(
            t.detach().to(target.device)
            for t in (make_input(block, batch, length), mask, ids, *make_state(block, batch))
        )

    traced = torch.jit.trace(forward, example(2, 5, masked=0))
    assert "mamba2_npu::" not in str(traced.inlined_graph)
    for inputs in (example(2, 5, 0.3), example(3, 150, 0.3), example(1, 1, 0)):
        assert_close(traced(*inputs), forward(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("slots", [False, True])
def test_a_traced_step_advances_the_states_that_it_is_given(target, slots):
    block = make_block(target).requires_grad_(False)
    rows = torch.tensor([1, 0]).to(target.device)

    def step(x, conv, ssm, rows):
        return block.step(x, (conv, ssm), rows if slots else None)

    x, state = make_input(block, 2, 3).detach(), make_state(block, 2).detach()
    traced, twin = torch.jit.trace(step, (x[:, 0], *state.clone(), rows), check_trace=False), state.clone()
    for token in x.unbind(1):
        assert_close([traced(token, *state, rows.flip(0)), state], [step(token, *twin, rows.flip(0)), twin])
    token, state, rows = (
        make_input(block, 3, 1).detach()[:, 0],
        make_state(block, 3).detach(),
        rows.new_tensor([2, 0, 1]),
    )
    assert_close(traced(token, *state.clone(), rows), step(token, *state, rows))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_a_traced_language_model():
    model = tiny_model().requires_grad_(False)
    traced, ids = torch.jit.trace(lambda ids: model(ids).logits, tokens(1, 4)), tokens(2, 70)
    assert_close(traced(ids), model(ids).logits)


def test_the_flop_counter_counts_every_op(target):
    block = make_block(target, chunk_size=8)
    x, tokens = make_input(block, 2, 16), 32
    with FlopCounterMode(display=False) as forward, torch.no_grad():
        block(x)
    projections = 2 * tokens * (block.in_proj.weight.numel() + block.out_proj.weight.numel())
    scan = 2 * tokens * (8 * (8 + 32) + 2 * 32 * 8)
    conv, cumsum, norm = 2 * tokens * 48 * 4, 2 * tokens * 4, 5 * tokens * 32
    assert forward.get_total_flops() == projections + scan + conv + cumsum + norm
    with FlopCounterMode(display=False) as both:
        block(x).sum().backward()
    assert both.get_total_flops() == 3 * forward.get_total_flops()

    for name, make in samples.SMALL.items():
        sample = make()
        with FlopCounterMode(display=False) as counter:
            outputs = sample.call(target, sample.inputs(target.device, torch.float32))
            only_forward = counter.get_total_flops()
            (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
        assert 0 < 2 * only_forward < counter.get_total_flops() <= 3 * only_forward, name
    with FlopCounterMode(display=False) as counter:
        state, weight = block.init_state(2), block.conv1d.weight[:, 0]
        ops.step(
            state.conv[:, 0].clone(),
            x[:, 0, :4],
            *state,
            weight,
            None,
            block.A_log,
            block.dt_bias,
            backend=target.backend,
        )
    assert counter.get_total_flops() == 2 * (2 * 48 * 4 + 4 * 32 * 8)
