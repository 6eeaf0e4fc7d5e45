"""Taking away a flag or a barrier makes the emulator refuse the kernel.

The emulator lists the source lines at which a launch synchronised, and can run as if one of them were deleted.
"""

import functools
import re
from pathlib import Path

import torch

from mamba2_npu.backends.ascend import runtime
from mamba2_npu.backends.ascend.sum_parts import sum_parts
from tests.ascend import emulator
from tests.ascend.emulator.build import KERNELS

from .calls import Sizes, attend_and_turn, choose, launcher_calls

SOURCES = [path for path in sorted(KERNELS.glob("*/*")) if path.parent.name not in ("host", "atb")]
# Several tiles on one core, so that every ring's buffers are used again.
SIZES = [Sizes(batch=3, length=80, heads=2, headdim=24, d_state=8, groups=1, chunk_length=32), Sizes(9, 2, 1, 8, 8, 1)]
FUSED_SIZES = Sizes(batch=1, length=300, heads=3, headdim=64, d_state=64, groups=1)
STEP_SIZES = Sizes(batch=2, length=1, heads=1, headdim=8, d_state=128, groups=1)
CONV_SIZES = Sizes(batch=1, length=190, heads=1, headdim=16, d_state=8, groups=1)
NARROW_SIZES = FUSED_SIZES._replace(length=9, heads=1, headdim=32)  # its sums are too small to order themselves


def record_launches(chip, monkeypatch):
    """{kernel: functions that each run one of its launches again}"""
    launch, launches = runtime.launch, {}

    def launch_and_keep(source, entry, *args):
        launches.setdefault(entry, []).append(functools.partial(launch, source, entry, *args))
        launch(source, entry, *args)

    monkeypatch.setattr(runtime, "launch", launch_and_keep)
    chip.cores = 1
    for sizes in SIZES:
        for dtype, packed in ((torch.bfloat16, True), (torch.float32, False)):
            for call in launcher_calls(sizes, dtype, packed=packed).values():
                call()
    launcher_calls(STEP_SIZES, torch.bfloat16)["step"]()
    sum_parts([torch.rand(5, 3 * 4096)])
    choose()
    chip.cores = 2  # one block
    for dtype in (torch.bfloat16, torch.float16):
        calls = launcher_calls(FUSED_SIZES, dtype, packed=True)
        calls["fused_scan_fwd"](), calls["fused_scan_bwd"]()
        calls = launcher_calls(CONV_SIZES, dtype, packed=True)
        calls["cube_conv_fwd"](), calls["cube_conv_bwd"]()
    attend_and_turn()
    launcher_calls(NARROW_SIZES, torch.bfloat16)["fused_scan_fwd"]()
    return launches


def is_refused_without(site, run):
    with emulator.without(site):
        try:
            run()
        except emulator.Fault as fault:
            assert re.search("unordered (pipes|cores)", str(fault))
            return True
    return False


def sites_needed(runs):
    """{site: whether some run fails without it}"""
    needed = {}
    for run in runs:
        with emulator.counting(compute=False) as launches:
            run()
        for site in launches[0].sites:
            needed[site] = needed.get(site) or is_refused_without(site, run)
    return needed


def test_every_synchronisation_is_needed(chip, monkeypatch):
    by_kernel = {kernel: sites_needed(runs) for kernel, runs in record_launches(chip, monkeypatch).items()}
    assert set(by_kernel) == {name for source in SOURCES for name in emulator.kernel_names(source)}

    for kernel, sites in by_kernel.items():
        # A shared helper's barrier can be spare in one kernel, where another follows it. Nothing else may be.
        spare = [site for site, needed in sites.items() if not needed and not re.search(r"\.h:\d+ barrier", site)]
        assert not spare, kernel
        kinds = {site.split()[-1] for site, needed in sites.items() if needed}
        assert kinds >= {"V", "MTE2_V", "V_MTE2", "V_MTE3", "MTE3_V"}, kernel
        if kernel.startswith(("fused", "cube")):
            assert kinds >= {"MTE2_MTE1", "MTE1_MTE2", "MTE1_M", "M_MTE1", "M_FIX", "FIX_M", "0", "1"}, kernel

    needed_lines = {site.split()[0] for sites in by_kernel.values() for site, needed in sites.items() if needed}
    written_lines = {
        f"{source}:{number}"
        for source in SOURCES
        for number, line in enumerate(source.read_text().splitlines(), start=1)
        if re.search(r"PipeBarrier<|SetFlag<", line)
    }
    # Every helper ends with a barrier. In two, all callers happen to pass another before they use the result.
    never_needed = sorted(Path(line.rpartition(":")[0]).name for line in written_lines - needed_lines)
    assert never_needed == ["convolution.h", "transpose.h"]
