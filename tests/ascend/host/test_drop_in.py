"""A script that was written for mamba_ssm on a GPU, run on the simulated device."""

from tests.compat.test_cuda import SCRIPT, run


def test_its_cuda_devices_autocast_and_scaler_go_to_the_npu(monkeypatch):
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "ascend")
    done = run(SCRIPT)
    assert done.stdout.splitlines() == ["npu True"], done.stderr
    assert done.stderr.count("the NPU takes its place") == 1
