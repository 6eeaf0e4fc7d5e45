"""The weight type in the encodings that publishers use, on the portable back end. `cpu/test_builds.py` has ours."""

import copy
import io

import pytest
import torch

from mamba2_npu.backends.encoding import PLAIN, Encoding
from mamba2_npu.quantization import QuantizedWeight
from tests.conftest import Target

from .encodings import E4M3, ENCODINGS, check_experts, check_projection, check_rows, encoded

PORTABLE = Target("cpu", "portable")
EACH = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)


@EACH
def test_values_projections_rows_and_experts(encoding):
    weight, exact = encoded(encoding, 2, 20, 160)
    assert weight.encoding == encoding and weight.shape == (2, 20, 160)
    assert weight.packed.nbytes + weight.scales.nbytes == 2 * 32 * encoding.row_bytes(160)
    torch.testing.assert_close(weight.dequantize(), exact.float(), rtol=1e-6, atol=1e-7)
    check_projection(PORTABLE, encoding, torch.float32, 3, 160, 20)
    check_rows(PORTABLE, encoding)
    check_experts(PORTABLE, encoding, torch.float32, 3)


@EACH
@pytest.mark.parametrize("outputs", [16, 20])
def test_it_stays_packed_when_joined_stacked_copied_and_saved(encoding, outputs):
    parts = [encoded(encoding, outputs, 64)[0] for _ in range(2)]
    floats, file = [part.dequantize() for part in parts], io.BytesIO()
    torch.save(stack := torch.stack(parts), file)
    for result, expected in [
        (torch.cat(parts), torch.cat(floats)),
        (torch.cat([stack, stack], dim=1), torch.stack(floats).repeat(1, 2, 1)),
        (copy.deepcopy(stack)[1], floats[1]),
        (torch.load(io.BytesIO(file.getvalue())), torch.stack(floats)),
    ]:
        assert type(result) is QuantizedWeight and torch.equal(result.dequantize(), expected)


def test_weights_of_different_encodings_are_joined_as_floats():
    parts = [encoded(encoding, 16, 64)[0] for encoding in (PLAIN[4], ENCODINGS["iq4"])]
    for join in (torch.cat, torch.stack):
        assert torch.equal(join(parts), join([part.dequantize() for part in parts]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("int3",), "the code"),
        (("int4", 48), "48 inputs"),
        (("int4", 32, torch.int8), "the scales"),
        (("fp4", 16, E4M3, "zero"), "offsets"),
    ],
)
def test_what_cannot_be_encoded_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Encoding(*arguments)


def test_rows_that_do_not_fit_the_encoding_are_refused():
    rows = PLAIN[4].pack(torch.zeros(2, 64, dtype=torch.uint8), torch.ones(2, 2).half())
    with pytest.raises(ValueError, match="a row has 2 of"):
        QuantizedWeight.from_rows((2, 64), Encoding("int4", 64), torch.float32, lambda at: rows)
