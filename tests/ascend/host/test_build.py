"""`build-ascend` and what `auto` makes of its verdicts. tests/ascend/run also runs it whole, without faults."""

import dataclasses
import faulthandler
import os
import re
import shutil
import tempfile

import pytest
import torch

from mamba2_npu import cli, ops
from mamba2_npu.backends import ascend
from mamba2_npu.backends.ascend import build, checks, machine, routing, runtime, self_check, timing
from mamba2_npu.backends.ascend import report as ascend_report
from mamba2_npu.backends.ascend.samples import LONG_RAGGED, RAGGED, TYPICAL, Samples, Sizes
from mamba2_npu.backends.ascend.timing import Timing
from mamba2_npu.cli import model_report
from mamba2_npu.nn.layers import Projection
from tests.ascend import emulator
from tests.ascend.standin import launches, ledger
from tests.block.blocks import check_against_recurrence, make_block, make_input
from tests.closeness import assert_close
from tests.conftest import Target

from .helpers import cumsum, cumsum_inputs, names, python

AUTO = Target("npu", "auto")
DEVICE = torch.device("npu:0")
TINY = Sizes(batch=1, length=5, heads=2, headdim=16, groups=1, d_state=4, extras=False)


def look_again():
    build.current.cache_clear()
    routing.forget()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache of the test's own, where all is compiled and nothing is checked."""
    runtime.binding()
    compiled = build.current()
    with monkeypatch.context() as patch:
        patch.setenv("MAMBA2_NPU_CACHE", str(tmp_path / "a cache"))
        look_again()
        build.current().folder.mkdir(parents=True)
        for file in (compiled.binding, *compiled.kernels.values()):
            shutil.copy(file, build.current().folder)
        yield build.current()
    look_again()


def native_launches(dtype=torch.float32):
    block = make_block(AUTO, dtype=dtype)
    with launches.recording() as log:
        check_against_recurrence(block, make_input(block, 2, 9), times=2)
    return set(names(log, "ascendc", "atb"))


def info(capsys):
    capsys.readouterr()
    assert cli.main(["info"]) == 0
    return capsys.readouterr().out


def test_before_any_build_auto_is_portable_and_right_and_says_so_once(cache, capsys, caplog):
    assert native_launches() == set()
    assert caplog.text.count("run `mamba2-npu build-ascend`") == 1
    assert f"not built and checked for Ascend910B3, CANN {os.environ['STANDIN_CANN']}," in info(capsys)
    with pytest.raises(RuntimeError, match="run `mamba2-npu build-ascend`"):
        cumsum(cumsum_inputs())


@pytest.mark.parametrize("change", [dict(chip="Ascend910B4"), dict(cann="8.2.0"), dict(torch_npu="9"), dict(atb=None)])
def test_verdicts_hold_for_one_machine(change):
    assert ascend.unavailable() is None
    with pytest.raises(build.Unavailable, match="not built and checked"):
        build.Build(dataclasses.replace(build.current().machine, **change)).verdicts()


@pytest.mark.parametrize("file", ["step/scan.cpp", "common/tile.h", "host/binding.cpp", "CMakeLists.txt"])
def test_verdicts_hold_for_one_version_of_the_sources(file, tmp_path, monkeypatch):
    this_machine = build.current().machine
    shutil.copytree(build.current().sources, tmp_path / "ascend")
    monkeypatch.setattr(build, "data_dir", lambda name: tmp_path)
    assert build.Build(this_machine).verdicts()
    with (tmp_path / "ascend" / file).open("a") as source:
        source.write("\n")
    with pytest.raises(build.Unavailable, match="not built and checked"):
        build.Build(this_machine).verdicts()


def test_auto_uses_only_what_passed(cache, monkeypatch, capsys):
    cache.kernels["gated_norm/gated_norm"].unlink()
    monkeypatch.setenv("STANDIN_COMPILER", "a compiler that fails")
    faults = "skip:chunk_cumsum_bwd refuse:causal_conv_bwd skip:scan skip:fused skip:cube crash:step skip:RmsNorm"
    monkeypatch.setenv("STANDIN_FAULTS", faults)
    monkeypatch.setattr(ascend_report, "SIZES", TINY)
    monkeypatch.setattr(ascend_report, "ROUNDS", 1)
    monkeypatch.setattr(model_report, "MODELS", [])
    for check in checks.OFFERED:  # each one that fails would take a new child
        monkeypatch.delitem(checks.CHECKS, check)
    assert cli.main(["build-ascend", "--device", "1", "--report"]) == 1

    report = capsys.readouterr().out
    assert "13 of 29 passed" in report and "TOO LARGE" not in report
    assert "| chunk_cumsum_fwd | float16 |" in report and "| block decode step | bfloat16 |" in report
    assert "| scan_fwd |" not in report
    timed = {check for check, timings in cache.timings().items() if timings}
    assert timed == {check for check, failure in routing.verdicts().items() if failure is None}
    forms = {dtype + way for dtype in ("float32", "float16", "bfloat16") for way in ("", ", replayed")}
    assert {timing.form for timing in cache.timings()["chunk_cumsum_fwd"]} == forms
    cache.save_verdicts(routing.verdicts())  # the emulator's times must not decide what follows
    routing.forget()
    assert native_launches(torch.bfloat16) == {"chunk_cumsum_fwd", "causal_conv_fwd", "Linear"}
    shown = info(capsys)
    for line in (
        "chunk_cumsum_fwd: passed",
        "chunk_cumsum_bwd: not used: differs from the portable op",
        "gated_norm_fwd: not used: gated_norm/gated_norm.cpp did not compile; see ",
        "step: not used: crashed",
        "atb_rms_norm_float16: not used: differs",
    ):
        assert line in shown
    assert "the test asked for this failure" in routing.verdicts()["causal_conv_bwd"]
    x = torch.ones(1, 16).npu()
    with pytest.raises(RuntimeError, match="cannot run gated_norm_fwd: it failed its self-check"):
        ops.gated_norm(x, None, x[0], backend="ascend")


def test_a_kernel_that_is_wrong_only_at_a_real_size_fails(monkeypatch):
    case = checks.CHECKS["chunk_cumsum_fwd"][0]

    def wrong_when_large(A, dt, *others):
        return case.portable(A * (2 if dt.shape[1] > 4 else 1), dt, *others)

    monkeypatch.setitem(checks.CHECKS, "chunk_cumsum_fwd", [case._replace(native=wrong_when_large)])
    monkeypatch.setattr(checks, "median_milliseconds", lambda *_: (1.0, 1.0))
    assert checks.disagreement("chunk_cumsum_fwd", DEVICE) is None
    assert "length=1024" in checks.timings("chunk_cumsum_fwd", DEVICE)


def test_a_kernel_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "hang:chunk_cumsum")
    [verdict] = self_check._check_in_child(["chunk_cumsum_fwd"], DEVICE, 0.5, tmp_path / "log")
    assert "ran for more than 0.5 s" in verdict


def test_without_atb_the_kernels_run_and_torch_does_the_projections(cache, monkeypatch):
    checked = []
    monkeypatch.setattr(self_check, "_check_in_child", lambda names, *_: checked.extend(names) or [[]] * len(names))
    monkeypatch.setattr(cache, "machine", dataclasses.replace(cache.machine, atb=None))
    assert cli.main(["build-ascend"]) == 0
    assert checked == [check for check in checks.CHECKS if not check.startswith("atb")] and "step" in checked
    assert routing.verdicts()["atb_linear_float32"] == machine.NO_ATB
    used = native_launches(torch.float16)
    assert "Linear" not in used and {"scan_output", "gated_norm_bwd"} <= used


def test_the_checks_launch_every_kernel_and_operation():
    current = build.current()
    entries = {entry for name in current.kernels for entry in emulator.kernel_names(current.sources / f"{name}.cpp")}
    with ledger.faults("skip:"), launches.recording() as log:
        for check, cases in checks.CHECKS.items():
            sizes = LONG_RAGGED if "fused" in check else TYPICAL if check == "step" else RAGGED
            for case in [case for case in cases if case.dtype != torch.float32] or cases:
                case.calls(case.arguments(Samples(sizes, case.dtype, DEVICE)))[0]()
    assert set(names(log, "ascendc", "atb")) == entries | {"Linear", "RmsNorm"}


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1.1])
def test_one_wrong_element_is_out_of_tolerance(wrong):
    expected = torch.ones(1000)
    actual = expected.index_fill(0, torch.tensor(7), wrong)
    assert checks.relative_error([expected, actual], [expected, expected]) > max(checks.TOLERANCE.values())


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        (dict(ASCEND_HOME_PATH=""), [], "ASCEND_HOME_PATH is not set; install the CANN toolkit"),
        (dict(ASCEND_HOME_PATH="/"), [], "has no AscendC compiler"),
        (dict(CXX="no-such-compiler"), [], "no-such-compiler is not on the PATH"),
        (dict(CXX="false", ATB_HOME_PATH=""), [], "the binding did not compile; see "),
        ({}, ["--device", "2"], "--device is 2; expected 0 to 1"),
        ({}, ["--timeout", "nan"], "--timeout is nan"),
    ],
)
def test_what_stops_a_build_is_named(variables, arguments, message, cache, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    look_again()
    assert cli.main(["build-ascend", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_another_chip_is_left_to_the_portable_back_end(cache, monkeypatch, caplog):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: "Ascend310P3")
    look_again()
    assert ascend.unavailable() == "the kernels are for Atlas A2, A3 and Ascend 950 chips, and this one is Ascend310P3"
    assert native_launches() == set()
    assert "build-ascend" not in caplog.text


def test_a_950_gets_the_kernels_without_the_cube(cache, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: "Ascend950PR_9579")
    other = build.Build(machine.detect())
    left_out = cache.kernels.keys() - other.kernels.keys()
    assert {"fused_scan/states", "fused_scan/outputs", "fused_scan/gradients"} <= left_out
    assert {"scan/mixing", "step/scan", "causal_conv/causal_conv"} <= other.kernels.keys()
    look_again()
    monkeypatch.setattr(runtime, "_kernel", runtime._kernel.__wrapped__)
    self_check._check_here(results := cache.folder / "results", DEVICE, 600, ["fused_scan_fwd_bfloat16"])
    faulthandler.cancel_dump_traceback_later()
    assert build.OtherCube.REASON in results.read_text()
    with pytest.raises(machine.Unavailable, match=r"install 9\.0 or later"):
        dataclasses.replace(other.machine, cann="8.5.0").ascendc_cmake()


def test_a_build_with_atb_serves_a_process_without_it(cache, monkeypatch):
    cache.save_verdicts(dict.fromkeys(checks.CHECKS))
    monkeypatch.delenv("ATB_HOME_PATH")
    look_again()
    assert routing.verdicts()["atb_linear_float16"] == machine.NO_ATB
    used = native_launches(torch.float16)
    assert "Linear" not in used and "gated_norm_bwd" in used


def test_a_graph_holds_what_was_fastest_in_one(cache):
    rows = [Timing("float32 norm", 16, 2, 1), Timing("float32 norm" + timing.REPLAYED, 16, 1, 2)]
    cache.save_verdicts(dict.fromkeys(checks.CHECKS), {"gated_norm_fwd": rows})
    routing.forget()
    x, weight = torch.ones(1, 16).npu(), torch.ones(16).npu()
    for run, expected in ((lambda step: step(), set()), (ascend.graph_capture(DEVICE), {"gated_norm_fwd"})):
        with launches.recording() as log:
            run(lambda: ops.gated_norm(x, None, weight))
        assert set(names(log, "ascendc", "atb")) == expected


def test_a_decode_steps_sizes_are_also_timed_in_a_graph(monkeypatch):
    monkeypatch.setattr(checks, "DECODE_SIZES", [TINY._replace(length=1)])
    monkeypatch.setattr(checks, "SLOW_MS", torch.inf)
    assert [each.form for each in checks.timings("step", DEVICE)[:2]] == ["float32", "float32, replayed"]


def save_speed_ups(cache, **speed_ups):
    """Every check passes, and is half as fast as torch but for the given {elements: speed-up}."""
    timings = {check: [] for check in checks.CHECKS}
    for check, cases in checks.CHECKS.items():
        for case in () if check in checks.OFFERED else cases:
            arguments = case.arguments(Samples(TINY, case.dtype, torch.device("cpu")))
            form = routing.workload(checks.kernel_of(check), arguments).form
            timings[check] += [Timing(form, size, 1, ratio) for size, ratio in speed_ups.get(check, {1: 0.5}).items()]
    cache.save_verdicts(dict.fromkeys(checks.CHECKS), timings)
    routing.forget()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_leaves_out_what_lost_to_torch(cache, dtype, capsys):
    save_speed_ups(cache)
    assert native_launches(dtype) == set()
    assert "step: passed, faster than torch in 0 of 3 timings" in info(capsys)
    save_speed_ups(cache, causal_conv_fwd={1: 2}, atb_linear_bfloat16={1: 2})
    assert native_launches(dtype) == {"causal_conv_fwd"} | ({"Linear"} if dtype == torch.bfloat16 else set())


@pytest.mark.parametrize(
    ("rows", "backend", "expected"),
    [
        (1, "auto", []),
        (3, "auto", []),  # both lost at the size below
        (4, "auto", ["RmsNorm"]),
        (8, "auto", ["gated_norm_fwd"]),
        (50, "auto", ["gated_norm_fwd"]),
        (1, "ascend", ["RmsNorm"]),
    ],
)
def test_the_fastest_of_three_candidates_is_chosen_by_size(cache, rows, backend, expected):
    save_speed_ups(cache, gated_norm_fwd={32: 0.9, 64: 2, 128: 3}, atb_rms_norm_float32={32: 0.9, 64: 4, 128: 2})
    x = torch.ones(rows, 16).npu()
    weight = torch.ones(16).npu()
    with launches.recording() as log:
        ops.gated_norm(x, None, weight, backend=backend)
    assert names(log, "ascendc", "atb") == expected


@pytest.mark.parametrize(
    ("torch_ms", "trains", "through_our_op", "atb_launches"),
    [
        ({}, True, False, 0),
        ({"a @ b.T": 1 + routing.LINEAR_OP_MS / 2}, True, False, 0),
        ({"a @ b.T": 2}, False, True, 1),
        ({"a @ b.T + bias": 2}, False, False, 0),
        ({"a @ b": 2}, True, True, 1),
        ({"a.T @ b": 2}, True, True, 1),
        ({"a @ b": 2, "a.T @ b": 2}, False, False, 0),
    ],
    ids=["loses", "wins by too little", "wins", "wins another form", "wins dx", "wins dweight", "needs no gradient"],
)
def test_a_projection_skips_our_op_unless_atb_repays_it(cache, torch_ms, trains, through_our_op, atb_launches):
    forms = dict.fromkeys(["a @ b.T", "a @ b", "a.T @ b"], 0.5) | torch_ms
    timings = [Timing(f"bfloat16 {form}", 1, 1, milliseconds) for form, milliseconds in forms.items()]
    cache.save_verdicts(dict.fromkeys(checks.CHECKS), {"atb_linear_bfloat16": timings})
    routing.forget()
    layer = Projection(torch.nn.Linear(16, 32, bias=False, device=DEVICE, dtype=torch.bfloat16), "auto")
    x = torch.randn(2, 3, 16).to(DEVICE, torch.bfloat16).requires_grad_()
    on_host = torch.autograd.profiler.profile()
    with launches.recording() as log, on_host, torch.set_grad_enabled(trains):
        y = layer(x)
        if trains:
            y.backward(y)
    assert any(event.name.startswith("mamba2_npu::") for event in on_host.function_events) == through_our_op
    assert names(log, "atb") == ["Linear"] * atb_launches
    assert_close(y, (x.cpu().float() @ layer.module.weight.cpu().float().T).bfloat16(), torch.bfloat16)


def test_the_users_build_settings_do_not_reach_the_toolkit(cache, monkeypatch):
    binary = cache.kernels["scan/output"]
    binary.unlink()
    for name, value in dict(
        CMAKE_GENERATOR="No Such Generator",
        CMAKE_CXX_COMPILER_LAUNCHER="false",
        CXX="/nowhere/ccache g++",
        CXXFLAGS="--no-such-flag",
        MAKEFLAGS="--dry-run",
    ).items():
        monkeypatch.setenv(name, value)
    cache.compile(jobs=1)
    assert binary.exists()


def test_a_home_that_cannot_be_written_gives_a_private_temporary_cache(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # permissions would not stop root
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MAMBA2_NPU_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = build.cache_folder()
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(build.Unavailable, match="is not private; set MAMBA2_NPU_CACHE"):
        build.cache_folder()


EIGHT_RANKS = """
    import multiprocessing
    import sys

    from mamba2_npu import cli
    from mamba2_npu.backends.ascend import build, self_check

    # Forked before any device is open, which spares each rank the imports.
    processes = multiprocessing.get_context("fork")
    all_waiting, acquire = processes.Barrier(8), build.FileLock.acquire

    def acquire_together(lock):
        if not lock.is_locked:
            all_waiting.wait(120)
        return acquire(lock)

    build.FileLock.acquire = acquire_together
    self_check._check_in_child = lambda names, *_: [[]] * len(names)
    ranks = [processes.Process(target=lambda: sys.exit(cli.main(["build-ascend"]))) for _ in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
"""


def test_of_eight_processes_that_start_together_one_builds_and_checks(cache):
    cache.kernels["step/scan"].unlink()
    done = python(EIGHT_RANKS)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("compiled step/scan.cpp") == done.stdout.count("checking and timing") == 1
    assert done.stdout.count(f"{len(checks.CHECKS)} of {len(checks.CHECKS)} passed") == 8
    assert cache.kernels["step/scan"].exists()


def test_a_runtime_without_a_launch_call_is_named_before_compiling(cache, monkeypatch, capsys):
    declared = (cache.sources / "host/acl.h").read_text()
    assert all(f'"{name}"' in declared for name in machine.LAUNCH_CALLS)
    monkeypatch.setattr(machine, "LAUNCH_CALLS", (*machine.LAUNCH_CALLS, "aclrtNewerCall"))
    assert cli.main(["build-ascend"]) == 1
    assert "has no aclrtNewerCall; install the CANN toolkit, 8.3 or later" in capsys.readouterr().err


def test_info_names_releases_that_do_not_belong_together(cache, monkeypatch, capsys):
    assert "mismatch" not in info(capsys)
    monkeypatch.setattr(torch.npu.utils, "get_cann_version", lambda module: "8.5.0")
    monkeypatch.setattr(machine, "version", lambda package: "2.8.0.post4")
    monkeypatch.setattr(torch, "__version__", "2.9.0+cpu")
    shown = info(capsys)
    assert "mismatch: torch_npu 2.8.0.post4 is built for torch 2.8.0, not 2.9.0+cpu" in shown
    assert "mismatch: torch_npu 2.8.0.post4 is listed for CANN 9.0, not 8.5.0; install one of" in shown
    monkeypatch.setattr(machine, "version", lambda package: "2.9.0")
    assert "mismatch" not in info(capsys)


def scan_kernels(backend, dtype=torch.bfloat16, headdim=64, trains=True):
    """Which scan runs a forward, and then which a backward."""
    x, B = (torch.randn(1, 5, 1, width).to(DEVICE, dtype).requires_grad_() for width in (headdim, 64))
    A = -torch.ones(1, device=DEVICE)
    with launches.recording() as log, torch.set_grad_enabled(trains):
        y, _ = ops.ssd(x, x[..., 0], A, B, B, dt_bias=A, backend=backend)
        if trains:
            y.sum().backward()
    ways = {"fused_outputs": "fused", "fused_gradients": "fused", "scan_output": "staged", "scan_head": "staged"}
    return [way for name in names(log, "ascendc") for start, way in ways.items() if name.startswith(start)]


@pytest.mark.parametrize("backend", ["auto", "ascend"])
def test_the_staged_scan_takes_what_the_fused_one_refuses_failed_or_lost(cache, backend):
    def plant(failed=None, timings=None):
        cache.save_verdicts({check: "wrong" if check == failed else None for check in checks.CHECKS}, timings or {})
        routing.forget()

    plant()
    assert scan_kernels(backend) == scan_kernels(backend, torch.float16) == ["fused", "fused"]
    assert scan_kernels(backend, headdim=16) == scan_kernels(backend, torch.float32) == ["staged", "staged"]
    assert scan_kernels(backend, torch.float32, trains=False) == ["staged"]
    plant(failed="fused_scan_bwd_float32")
    assert scan_kernels(backend, torch.float16) == ["staged", "staged"]
    assert scan_kernels(backend, torch.float16, trains=False) == ["fused"]
    assert scan_kernels(backend) == ["fused", "fused"]
    plant(failed="scan_fwd")
    assert scan_kernels(backend) == ["fused", "fused"]
    milliseconds = {"fused_scan_fwd_bfloat16": 3, "scan_fwd": 2, "fused_scan_bwd_bfloat16": 2, "scan_bwd": 3}
    plant(timings={check: [Timing("bfloat16", 1, time, 9)] for check, time in milliseconds.items()})
    assert scan_kernels(backend) == ["staged", "staged"]


def test_a_missing_verdict_is_no_pass(monkeypatch):
    monkeypatch.delitem(routing.verdicts(), "gated_norm_fwd")
    x = torch.ones(1, 16).npu()
    with pytest.raises(KeyError, match="gated_norm_fwd"):
        ops.gated_norm(x, x, backend="ascend")


def test_the_report_prints_the_estimate_beside_the_time(monkeypatch, capsys):
    monkeypatch.setattr(ascend_report, "median_milliseconds", lambda *_: (7.0, 14.0))
    ascend_report._row(ascend_report.row_name("fused_scan_fwd_bfloat16", torch.bfloat16), 0.0, 1.0, [], DEVICE)
    assert re.fullmatch(
        r"\| fused_scan_fwd_bfloat16 \| bfloat16 \| \S+ \| 0\.\d{3} \| 7.000 \| 14.000 \| 2.00 \|\n",
        capsys.readouterr().out,
    )
