"""Inductor and ONNX, which need a CPU toolchain or runtime of their own."""

import onnxruntime
import pytest
import torch

from tests.block.blocks import make_block, make_input, make_state
from tests.block.test_torch_features import check_one_graph
from tests.closeness import assert_close
from tests.conftest import Target

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("extras", ["none", "all"])
def test_inductor_makes_one_graph_for_all_lengths(target, extras):
    check_one_graph(make_block(target), "inductor", extras)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_with_states_as_plain_tensors(tmp_path, dynamo):
    block = make_block(Target("cpu", "portable"), ngroups=2).eval().requires_grad_(False)

    class WithPlainStates(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = block

        def forward(self, x, conv, ssm):
            y, state = self.block(x, state=(conv, ssm))
            return y, *state

    example = (make_input(block, 2, 9).detach(), *block.init_state(2))
    options = {"input_names": ["x", "conv", "ssm"], "dynamic_axes": {"x": {1: "length"}}}
    if dynamo:
        options = {"dynamic_shapes": ({1: torch.export.Dim("length")}, None, None)}
    torch.onnx.export(WithPlainStates().eval(), example, tmp_path / "block.onnx", dynamo=dynamo, **options)
    session = onnxruntime.InferenceSession(tmp_path / "block.onnx")
    for length in (1, 9, 150):
        x, state = make_input(block, 2, length).detach(), make_state(block, 2).detach()
        outputs = session.run(None, {"x": x.numpy(), "conv": state.conv.numpy(), "ssm": state.ssm.numpy()})
        assert_close([torch.from_numpy(output) for output in outputs], block(x, state=state))


@pytest.mark.parametrize("names", [["attention_mask"], ["seq_idx"], ["attention_mask", "seq_idx"]], ids="+".join)
def test_a_traced_onnx_graph_takes_padding_and_documents(tmp_path, names):
    block = make_block(Target("cpu", "portable")).eval().requires_grad_(False)

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = block

        def forward(self, x, *layout):
            return self.block(x, **dict(zip(names, layout, strict=True)))

    def inputs(batch, length):
        ids = torch.arange(batch * length).view(batch, length)
        layout = {"attention_mask": (ids % 5 != 1).long(), "seq_idx": ids // 7}
        return {"x": make_input(block, batch, length).detach()} | {name: layout[name] for name in names}

    model, example = Positional().eval(), inputs(2, 9)
    options = {"input_names": list(example), "dynamic_axes": {name: {0: "batch", 1: "length"} for name in example}}
    torch.onnx.export(model, tuple(example.values()), tmp_path / "block.onnx", dynamo=False, **options)
    session = onnxruntime.InferenceSession(tmp_path / "block.onnx")
    for given in (example, inputs(1, 1), inputs(3, 150)):
        (y,) = session.run(None, {name: values.numpy() for name, values in given.items()})
        assert_close(torch.from_numpy(y), model(*given.values()))
