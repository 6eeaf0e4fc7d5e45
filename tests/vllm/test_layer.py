"""The plugin's mixer through a run of steps, on vLLM's pages and metadata, against whole sequences in fp64.

It runs on vLLM's CPU platform, and on the simulated NPU under vllm-ascend's, where decode steps are graphs.
"""

from contextlib import contextmanager

import pytest
import torch
from vllm.platforms import current_platform

from mamba2_npu import ops
from tests.vllm import rig
from tests.vllm.rig import Row

DEVICE = current_platform.device_type
SIZES = dict(heads=2, headdim=32, groups=1, d_state=128)
SLOTS = 12
DTYPES = [("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")]


class Steps:
    """Feeds a mixer random tokens, and checks each output against all that its sequence has accepted."""

    def __init__(self, config):
        self.mixer, self.dtype = rig.new_mixer(config, **SIZES), config.model_config.dtype
        self.exact = {name: value.double() for name, value in self.mixer.state_dict().items()}
        self.mixer.to(DEVICE)
        self.batches, self.inputs = rig.Batches(config, self.mixer, DEVICE), {}
        self.pages = rig.bind_pages(self.mixer, self.batches.spec, SLOTS, DEVICE)

    def expected(self, projected):
        heads, headdim, groups, d_state = SIZES.values()
        inner, width = heads * headdim, groups * d_state
        z, xBC, dt = projected[None].double().split([inner, inner + 2 * width, heads], 2)
        xBC, _ = ops.causal_conv(xBC, self.exact["conv1d.weight"][:, 0], self.exact["conv1d.bias"])
        x, B, C = xBC.split([inner, width, width], 2)
        x, B, C = x.unflatten(2, (heads, -1)), B.unflatten(2, (groups, -1)), C.unflatten(2, (groups, -1))
        y, _ = ops.ssd(x, dt, self.exact["A"], B, C, self.exact["D"], dt_bias=self.exact["dt_bias"])
        return ops.gated_norm(y.flatten(2), z, self.exact["norm.weight"], group_size=inner // groups)[0]

    def draw(self, tokens):
        return torch.randn(tokens, len(self.exact["in_proj.weight"])).to(self.dtype)

    def forward(self, projected, metadata):
        """The layer between its projections."""
        y = projected.new_empty(len(projected), self.mixer.intermediate_size)
        with self.batches.running(metadata):
            self.mixer.conv_ssm_forward(projected, y)
        return self.mixer.norm(y, projected[:, : y.shape[1]])

    def eager(self, projected, metadata):
        return self.forward(projected.to(DEVICE), metadata)

    def decoder(self, rows, tokens):
        """What runs decode steps of this size. As vLLM does, it captures one whose rows are all padding."""
        if DEVICE == "cpu":
            return self.eager
        projected, metadata, graph = self.draw(tokens).npu(), self.batches.build(rows, tokens), torch.npu.NPUGraph()
        self.forward(projected, metadata)
        with torch.npu.graph(graph):
            y = self.forward(projected, metadata)

        def replay(new, _):
            projected.copy_(new)
            graph.replay()
            return y

        return replay

    def check(self, rows, run=None, tokens=None):
        projected = self.draw(tokens or sum(row.tokens for row in rows))
        y, start = (run or self.eager)(projected, self.batches.build(rows, tokens)).cpu().double(), 0
        for row in rows:
            own, start, slot = slice(start, start + row.tokens), start + row.tokens, row.slots[0]
            if slot:
                self.inputs[slot] = torch.cat([self.inputs.get(slot, projected)[: row.past], projected[own]])
                expected = self.expected(self.inputs[slot])[row.past :]
                tolerance = (2e-5 if self.dtype == torch.float32 else 3e-2) * expected.abs().max().item()
                torch.testing.assert_close(y[own], expected, rtol=0, atol=tolerance)

    def assert_only_written(self, slots):
        """Neither the other pages, the null block among them, nor the end of any page."""
        is_written = self.pages.cpu() != rig.UNWRITTEN
        assert is_written.any(1).nonzero().flatten().tolist() == sorted(slots)
        assert not is_written[:, -rig.PAGE_PADDING :].any()


@contextmanager
def stepping(dtype, state_dtype, drafts=0):
    config = rig.engine_config(rig.hybrid_config(**SIZES), drafts, dtype=dtype, mamba_ssm_cache_dtype=state_dtype)
    with rig.one_rank(config), torch.no_grad():
        yield Steps(config)


@pytest.mark.parametrize(("dtype", "state_dtype"), DTYPES)
def test_prompts_in_parts_and_padded_decode_steps(dtype, state_dtype):
    with stepping(dtype, state_dtype) as steps:
        decode = steps.decoder([Row([0], 1, 1)] * 4, 4)
        steps.check([Row([5], 1, is_prompt=True), Row([2], 130, is_prompt=True), Row([9], 7, is_prompt=True)])
        steps.check([Row([9], 1, 7), Row([5], 1, 1), Row([2], 20, 130, True), Row([3], 2, is_prompt=True)], tokens=32)
        steps.check([Row([2], 1, 150), Row([3], 1, 2), Row([5], 1, 2), Row([0], 0)], decode, 4)
        steps.check([Row([5], 1, 3), Row([9], 1, 8), Row([0], 1), Row([0], 1)], decode, 4)
        steps.check([Row([3], 1, 3), Row([9], 3, is_prompt=True)])  # a new sequence in a used page
        steps.assert_only_written([2, 3, 5, 9])


@pytest.mark.parametrize(("dtype", "state_dtype"), DTYPES)
def test_drafts_that_are_accepted_in_part(dtype, state_dtype):
    first, second, third, padding = [4, 1, 7], [2, 9, 3], [5, 6, 8], [0, 0, 0]
    with stepping(dtype, state_dtype, drafts=2) as steps:
        verify = steps.decoder([Row(padding, 3, 1)] * 3, 9)
        steps.check([Row(first, 20, is_prompt=True), Row(second, 2, is_prompt=True)])
        steps.check([Row(first, 3, 20), Row(second, 3, 2), Row(padding, 3)], verify, 9)
        steps.check([Row(second, 2, 5, accepted=3), Row(first, 3, 21), Row(third, 5, is_prompt=True)])
        steps.check([Row(first, 3, 23, accepted=2), Row(second, 1, 7, accepted=2), Row(padding, 0)], verify, 9)
        steps.check([Row(third, 3, 5), Row(second, 3, 8), Row(first, 3, 26, accepted=3)], verify, 9)
        steps.assert_only_written(range(1, 10))
