"""`profile` without an NPU."""

import json

import pytest
import torch

from mamba2_npu import Mamba2Block, cli, profile


def events(folder):
    [trace] = folder.glob("*.pt.trace.json")
    return [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("ph") == "X"]


def test_a_trace_has_a_range_for_each_op_inside_its_step(tmp_path):
    block, x = Mamba2Block(16, headdim=8, d_state=4), torch.randn(1, 5, 16)
    with profile(tmp_path / "new folder") as steps:
        y = block(x)
        steps.step()
        y.sum().backward()
    ranges = {event["name"]: (event["ts"], event["ts"] + event["dur"]) for event in events(tmp_path / "new folder")}
    for op in ("causal_conv", "chunk_cumsum", "scan", "gated_norm"):
        for step, direction in (("step 0", "fwd"), ("step 1", "bwd")):
            start, end = ranges[f"mamba2_npu::{op}_{direction}"]
            assert ranges[step][0] <= start <= end <= ranges[step][1]


def test_a_failure_still_leaves_its_trace(tmp_path):
    with pytest.raises(ZeroDivisionError), profile(tmp_path):
        torch.ones(2).exp(), 1 / 0
    assert "aten::exp" in {event["name"] for event in events(tmp_path)}


def test_a_second_trace_keeps_the_first(tmp_path):
    for _ in range(2):
        with profile(str(tmp_path)):
            pass
    assert len(list(tmp_path.iterdir())) == 2


def test_a_bad_folder_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError), profile(tmp_path / "file"):
        pytest.fail("the block ran")


def test_what_needs_an_npu_says_so(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="torch_npu is not installed"), profile(tmp_path, dump_arguments=True):
        pytest.fail("the block ran")
    assert cli.main(["build-ascend"]) == 1
    assert "torch_npu is not installed" in capsys.readouterr().err
