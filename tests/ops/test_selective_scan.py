"""What is particular to Mamba-1's scan: extreme decays, and its memory under every kind of derivative."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mamba2_npu import ops
from tests.closeness import assert_close


def operands(length, channels, d_state, dtype=torch.float32):
    x, dt = torch.randn(2, 1, length, channels, dtype=dtype)
    B, C = torch.randn(2, 1, length, d_state, dtype=dtype)
    return x, dt, -torch.rand(channels, d_state, dtype=dtype), B, C


@pytest.mark.parametrize("backend", ["portable", "cpu"])
@pytest.mark.parametrize("size", [1e3, 1e20, 1e38])
def test_a_huge_decay_forgets_the_state(backend, size):
    x, dt, A, B, C = operands(5, 9, 3)
    A[:, 1] = -size
    exact = ops.selective_scan(*(each.double() for each in (x, dt, A, B, C)), backend="portable")
    assert_close(ops.selective_scan(x, dt, A, B, C, backend=backend), exact)


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def gradient_penalty(loss, dt):
    (first,) = torch.autograd.grad(loss(dt.requires_grad_()), dt, create_graph=True)
    first.square().sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("derive", [lambda loss, dt: torch.func.grad(loss)(dt), gradient_penalty])
def test_memory_grows_with_the_root_of_the_length(derive):
    peaks = []
    for length in (35, 143):
        x, dt, A, B, C = operands(length, 128, 128)
        with Peak() as mode:
            derive(lambda dt, rest=(A, B, C), x=x: ops.selective_scan(x, dt, *rest)[0].square().sum(), dt)
        peaks.append(mode.peak)
    assert peaks[1] < 2.6 * peaks[0]


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_second_derivatives_in_either_mode(outer, inner):
    x, dt, A, B, C = operands(4, 1, 2, torch.float64)

    def by_definition(dt):
        state, total = 0, 0
        for t, step in enumerate(torch.nn.functional.softplus(dt)[0]):
            state = (step * A).exp() * state + step * x[0, t] * B[0, t]
            total = total + (state * C[0, t]).sum()
        return total

    functions = lambda dt: ops.selective_scan(x, dt, A, B, C)[0].sum(), by_definition
    assert_close(*(getattr(torch.func, outer)(getattr(torch.func, inner)(f))(dt) for f in functions), torch.float64)


def test_functionalize_and_transforms_under_hooks_on_saved_tensors():
    x, dt, A, B, C = operands(5, 2, 2, torch.float64)

    def loss(dt):
        return ops.selective_scan(x, dt, A, B, C)[0].square().sum()

    (expected,) = torch.autograd.grad(loss(leaf := dt.clone().requires_grad_()), leaf)
    assert_close(torch.func.functionalize(torch.func.grad(loss))(dt), expected)
    with torch.autograd.graph.save_on_cpu():
        assert_close(torch.autograd.grad(torch.func.vmap(loss)(leaf[None]), leaf)[0], expected)
        assert_close(torch.func.jvp(loss, (dt,), (x,))[1], (expected * x).sum())
