"""The stand-in as an older CANN with its torch_npu, whichever wheel is installed.

The releases are those of the vendor's branches, in whose op_plugin_functions.yaml each op first appears.
"""

import os
from contextlib import contextmanager
from unittest.mock import patch

OLDER = ("8.3", "9.0")  # 8.5 has the same of our ops as 8.3
FIRST_RELEASE = {"npu.npu_moe_gating_top_k_softmax_v2.default": "9.0", "aten.mm.dtype": "9.1"}
# The wheels for CANN 8 set their random generator's state before each replay.
OF_A_REPLAY = {"aten.fill_.Scalar"} if os.environ.get("STANDIN_CANN", "").startswith("8.") else set()
lacking = set()  # the stand-in refuses to launch these


@contextmanager
def as_release(release):
    from mamba2_npu.backends.ascend.decoder import router

    def probe(name, op):
        installed = getattr(router, name)()
        return patch.object(router, name, lambda: installed and op not in lacking)

    lacking.update(op for op, first in FIRST_RELEASE.items() if release < first)
    try:
        with (
            probe("_has_chosen_softmax", "npu.npu_moe_gating_top_k_softmax_v2.default"),
            probe("_has_wide_product", "aten.mm.dtype"),
        ):
            yield
    finally:
        lacking.clear()
