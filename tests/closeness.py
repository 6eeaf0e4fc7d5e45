"""Comparison of values and gradients with an fp64 reference."""

import torch
from torch.utils._pytree import tree_leaves

# The largest error, as a share of the expected tensor's largest magnitude.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_close(actual, expected, dtype=torch.float32, *, times=1, floor=1.0):
    """Compares pytrees. Magnitudes under `floor` count as that, since a sum that cancels keeps its terms' error."""
    for index, (got, wanted) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        assert got.shape == wanted.shape, f"tensor {index}"
        if wanted.numel():
            got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
            error = (got - wanted).abs().max() / wanted.abs().max().clamp(min=floor)
            assert error <= times * TOLERANCE[dtype], f"tensor {index} of shape {list(got.shape)} is off by {error:.3g}"


def assert_identical(actual, expected):
    for index, (got, wanted) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        assert torch.equal(got.cpu(), wanted.cpu()), f"tensor {index}"


def with_gradients(outputs, inputs):
    """The outputs, then the inputs' gradients for a fixed random weighting of them that every dtype holds exactly."""
    outputs, inputs = tree_leaves(outputs), tree_leaves(inputs)
    generator = torch.Generator().manual_seed(1)
    weights = [
        (torch.randint(-16, 17, out.shape, generator=generator) / 16).to(out.dtype).to(out.device) for out in outputs
    ]
    used = [(out, weight) for out, weight in zip(outputs, weights, strict=True) if out.requires_grad]
    gradients = torch.autograd.grad([out for out, _ in used], inputs, [weight for _, weight in used], allow_unused=True)
    return [*outputs, *(torch.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True))]
