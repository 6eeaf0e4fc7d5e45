"""These tests need the real torch_npu on the stand-in: run them with tests/ascend/simulate -m pytest."""
