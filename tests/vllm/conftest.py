import gc
import os
import sys
import tempfile
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

from tests.vllm.offline import stay_offline

_folder = tempfile.TemporaryDirectory()
stay_offline(_folder.name)

# vllm-ascend imports these for models that never run here. Qwen's need torchvision, which pip has only for CUDA.
_UNUSED = [
    *("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"),
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
]
if find_spec("vllm_ascend"):
    sys.modules.update({name: MagicMock() for name in _UNUSED})


@pytest.fixture(autouse=True)
def quick_engines(monkeypatch):
    """Engines start in this process, without the collections that take most of their time, and leave no settings."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    before = dict(os.environ)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    yield
    os.environ.clear()
    os.environ.update(before)
