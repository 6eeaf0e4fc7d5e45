"""Inputs for kernel tests, and the comparison of a kernel with the portable one run in fp64."""

import torch

from mamba2_npu.backends import portable

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def column_slice(*shape, dtype=torch.float32):
    """Random values in a misaligned view between columns of NaN, as a slice of the projection would lie."""
    wide = torch.full((*shape[:-1], shape[-1] + 8), torch.nan, dtype=dtype)
    return wide[..., 3:-5].normal_()


def in_fp64(args):
    return [a.double() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]


def assert_near(actual, expected):
    """Within one rounding to `actual`'s dtype, and fp32 arithmetic's error at the scale of the largest value."""
    finite = expected[expected.isfinite()]
    scale = finite.abs().max().item() if finite.numel() else 0.0
    rounding = torch.finfo(actual.dtype)
    tolerance = {"rtol": rounding.eps, "atol": 2e-6 * scale + rounding.tiny * rounding.eps}
    torch.testing.assert_close(actual.double(), expected.double(), equal_nan=True, **tolerance)


def check(kernel, *args, reference=None):
    """Runs a launcher, compares every output, and returns them."""
    reference = reference or getattr(portable, kernel.__name__)
    results = [kernel(*args), reference(*in_fp64(args)), reference(*args)]
    for actual, exact, typed in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        assert actual.dtype == typed.dtype and actual.is_contiguous()
        assert_near(actual, exact)
    return results[0]
