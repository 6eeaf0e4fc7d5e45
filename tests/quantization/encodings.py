"""Weights in the publishers' encodings, with their values worked out here, and checks that every back end runs."""

import torch
import torch.nn.functional as F

from mamba2_npu import ops
from mamba2_npu.backends.encoding import Encoding
from mamba2_npu.quantization import QuantizedWeight
from tests.closeness import assert_close, with_gradients

E4M3 = torch.float8_e4m3fn
ENCODINGS = {
    "fp8-channels": Encoding("fp8", 1024, torch.bfloat16),
    "fp8-blocks": Encoding("fp8", 128, torch.float32),
    "fp8-halves": Encoding("fp8", 16),
    "nvfp4": Encoding("fp4", 16, E4M3),
    "mxfp4": Encoding("fp4", 32, torch.bfloat16),
    "iq4": Encoding("iq4"),
    "w8a8": Encoding("int8", 1024, torch.bfloat16),
    "w8a16-zeros": Encoding("int8", 16, torch.float16, "zero"),
    "w8a16": Encoding("int8", 64, torch.float32),
    "w4a16": Encoding("int4", 128, torch.bfloat16),
    "w4a16-channels": Encoding("int4", 1024),
    "w4a16-zeros": Encoding("int4", 64, torch.bfloat16, "zero"),
    "q2_k": Encoding("int4", 16, torch.float32, "minimum"),
    "q4_k": Encoding("int4", 32, torch.float32, "minimum"),
    "q5_0": Encoding("int5"),
    "q5_k": Encoding("int5", 32, torch.float32, "minimum"),
    "q6_k": Encoding("int6", 16, torch.float32),
    "bf16": Encoding("bf16", 1024),
    "fp16": Encoding("fp16", 1024),
}
HALF_BYTES = {
    "fp4": [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6],
    "iq4": [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
}


def random_codes(encoding, shape):
    """The codes, and their values in fp64."""
    if encoding.bits == 16:
        codes = torch.randn(shape).to(encoding.words(32)[1])
        return codes, codes.double()
    codes = torch.randint(2**encoding.bits, shape, dtype=torch.uint8)
    if encoding.code == "fp8":
        codes -= (codes % 128 == 127).byte()  # the NaNs
        return codes, codes.view(E4M3).double()
    if encoding.code in HALF_BYTES:
        return codes, torch.tensor(HALF_BYTES[encoding.code]).double()[codes.long()]
    return codes, codes.double() - 2 ** (encoding.bits - 1)


def encoded(encoding, *shape):
    """A random weight, and its values in fp64."""
    *rows, inputs = shape
    codes, values = random_codes(encoding, shape)
    size, groups = 1 / values.std() / inputs**0.5, (*rows, -(-inputs // encoding.group))
    factors = (torch.rand(rows) + 0.5) * size.float() if encoding.has_factors else None
    scales = (torch.randn(groups) * (1 if encoding.has_factors else size)).to(encoding.scale_dtype)
    offsets = None
    if encoding.offsets:
        offsets = torch.randint(-8, 8, groups) * (1 if encoding.offsets == "zero" else size)
        offsets = offsets.to(encoding.scale_dtype)

    def spread(part):
        return part.double()[..., torch.arange(inputs) // encoding.group]

    exact = (values - spread(offsets) if encoding.offsets == "zero" else values) * spread(scales)
    exact = exact + spread(offsets) if encoding.offsets == "minimum" else exact
    exact = exact if factors is None else exact * factors[..., None]
    parts = codes, scales, offsets, factors

    def read(at):
        return encoding.pack(*(None if part is None else part[at] for part in parts))

    return QuantizedWeight.from_rows(shape, encoding, torch.float32, read), exact


def check_projection(target, encoding, dtype, rows, inputs, outputs):
    weight, exact = encoded(encoding, outputs, inputs)
    x, bias = (torch.randn(shape).to(target.device, dtype).requires_grad_() for shape in ((rows, inputs), outputs))
    doubles = [value.detach().cpu().double().requires_grad_() for value in (x, bias)]
    there = weight.to(target.device, dtype)
    y = there.linear(x, bias, target.backend) if type(there) is QuantizedWeight else F.linear(x, there, bias)
    expected = F.linear(doubles[0], exact, doubles[1])
    assert_close(with_gradients(y, [x, bias]), with_gradients(expected, doubles), dtype, times=2)


@torch.no_grad()
def check_rows(target, encoding):
    weight, exact = encoded(encoding, 37, 192)
    weight, ids = weight.to(target.device), torch.tensor([36, 0, 17, 16])
    weight.backend = target.backend
    torch.testing.assert_close(
        F.embedding(ids.to(target.device), weight).cpu(), exact[ids].float(), rtol=1e-6, atol=1e-7
    )


def check_experts(target, encoding, dtype, tokens):
    (up, exact_up), (down, exact_down) = encoded(encoding, 3, 192, 128), encoded(encoding, 3, 128, 96)
    x, shares, ids = torch.randn(tokens, 128).to(dtype), torch.rand(tokens, 2), torch.rand(tokens, 3).topk(2).indices
    gate, value = torch.einsum("tkoi,ti->tko", exact_up[ids], x.double()).chunk(2, dim=-1)
    expected = torch.einsum("tkoi,tki,tk->to", exact_down[ids], F.silu(gate) * value, shares.double())
    stacks = (weight.to(target.device, dtype) for weight in (up, down))
    stacks = (ops.ExpertWeights(w.packed, w.scales, encoding=w.number) if hasattr(w, "packed") else w for w in stacks)
    y = ops.experts(*(each.to(target.device) for each in (x, shares, ids.int())), *stacks, backend=target.backend)
    assert_close([y], [expected], dtype, times=4)
