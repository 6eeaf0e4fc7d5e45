"""When the plugin takes over, and what it says when it cannot."""

import os
import subprocess
import sys

import pytest
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.platforms import current_platform

from tests.vllm import rig
from tests.vllm.models import small_model

SIZES = dict(heads=2, headdim=8, groups=1, d_state=8)
# Loads the plugins once as it is, after each of some changes, and then twice unchanged.
SCRIPT = """
import os, sys
from unittest.mock import patch
import vllm.plugins
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform

def load(case):
    vllm.plugins.plugins_loaded = False
    vllm.plugins.load_general_plugins()
    print("AFTER", case, sorted(op_registry_oot))

with patch.dict(os.environ, VLLM_PLUGINS=""):
    load("VLLM_PLUGINS")
with patch.object(type(current_platform), "device_type", "cuda"):
    load("cuda")
with patch("vllm.__version__", "0.37.0"):
    load("0.37")
with patch.dict(os.environ, VLLM_PLUGINS="mamba2_npu"):
    load("named")
load("again")
print("LOADED", sorted({name.split(".")[1] for name in sys.modules if name.startswith("mamba2_npu.")}))
"""


@pytest.fixture(scope="module")
def output():
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("case", ["VLLM_PLUGINS", "cuda", "0.37"])
def test_it_stays_off(output, case):
    assert f"AFTER {case} []" in output


@pytest.mark.parametrize("case", ["named", "again"])
def test_it_takes_over_the_mixer_and_its_norm(output, case):
    assert f"AFTER {case} ['MambaMixer2', 'Mixer2RMSNormGated']" in output


def test_only_an_unknown_release_gets_a_line(output):
    (line,) = (line for line in output.splitlines() if "mamba2_npu" in line)
    assert line.endswith("mamba2_npu is off: it supports vLLM 0.23, 0.30, 0.35, 0.36, and this is 0.37.0")


def test_it_loads_neither_our_models_nor_our_engine(output):
    (line,) = (line for line in output.splitlines() if "LOADED" in line)
    assert "'vllm'" in line and not any(f"'{part}'" in line for part in ("hf", "engine", "decoder"))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"use_replayssm": True}, {}, "does not support --use-replayssm; leave it out"),
        ({"mamba_cache_mode": "all"}, {}, "pass --mamba-cache-mode align"),
        ({"mamba_ssm_cache_dtype": "int8"}, {"headdim": 64, "d_state": 128}, "--mamba-ssm-cache-dtype int8; choose"),
        ({}, {"activation": "relu"}, "a mixer whose activation is relu"),
    ],
)
def test_a_setting_that_we_lack_is_refused(settings, options, message):
    config = rig.engine_config(rig.mamba2_config(**SIZES))
    vars(config.cache_config).update(settings)
    with rig.one_rank(config), pytest.raises(ValueError, match=message):
        rig.new_mixer(config, **SIZES | options)


@pytest.mark.parametrize("version", ["0.23.0", "0.30.1+empty"])
def test_only_drafts_are_refused_where_the_runner_does_not_count_the_accepted_ones(version, monkeypatch):
    plain, drafting = (rig.engine_config(rig.mamba2_config(**SIZES), drafts) for drafts in (0, 2))
    monkeypatch.setattr("vllm.__version__", version)
    with rig.one_rank(plain):
        assert type(rig.new_mixer(plain, **SIZES)).__module__ == "mamba2_npu.vllm.layers"
    with rig.one_rank(drafting), pytest.raises(ValueError, match=f"speculative decoding on vLLM {version[:4]}"):
        rig.new_mixer(drafting, **SIZES)


def test_a_norm_before_the_gate_is_refused_where_ranks_share_a_group(monkeypatch):
    model_config = small_model("falcon_h1", mamba_rms_norm=True, mamba_norm_before_gate=True).config
    model_config.architectures = ["FalconH1ForCausalLM"]
    monkeypatch.setattr(mamba_mixer2, "get_tensor_model_parallel_world_size", lambda: 2)
    with rig.one_rank(rig.engine_config(model_config)):
        assert mamba_mixer2.Mixer2RMSNormGated(256, 2).norm_before_gate
        with pytest.raises(ValueError, match="mamba_norm_before_gate on devices that share a group"):
            mamba_mixer2.Mixer2RMSNormGated(256, 1)


def test_the_line_says_when_no_kernels_of_ours_run(monkeypatch):
    config, lines = rig.engine_config(rig.mamba2_config(**SIZES)), []
    monkeypatch.setattr("mamba2_npu.vllm.layers._logger.info_once", lambda text, *values: lines.append(text % values))
    monkeypatch.setattr(f"mamba2_npu.backends.{current_platform.device_type}.unavailable", lambda: "they are not built")
    with rig.one_rank(config):
        rig.new_mixer(config, **SIZES)
    assert lines[0].endswith("on plain torch, which is slow: they are not built")
