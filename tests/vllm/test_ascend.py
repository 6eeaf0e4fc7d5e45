"""What only vllm-ascend's platform brings: launches, waits and refusals. `run` starts this on the simulated NPU."""

import pytest
import torch

from tests.ascend.standin.launches import recording
from tests.vllm import rig
from tests.vllm.models import small_model
from tests.vllm.rig import Row
from tests.vllm.test_layer import SIZES, stepping


def launches(steps, rows):
    projected, metadata = steps.draw(sum(row.tokens for row in rows)).npu(), steps.batches.build(rows)
    with recording() as log:
        steps.forward(projected, metadata)
    assert not any(launch.reads_back or launch.blocks_host for launch in log)
    # torch's own ops, such as a gather, see no state.
    shapes = {shape for launch in log for shape, _ in (*launch.inputs, *launch.outputs)}
    assert not {shape[-2:] for shape in shapes} & {state.shape[-2:] for state in steps.mixer.kv_cache}
    return [launch.name for launch in log]


def test_a_step_has_the_same_launches_for_any_number_of_sequences():
    decodes = [Row([slot], 1, 9) for slot in range(1, 6)]
    prompts = [Row([slot], 7 * slot, slot % 2 * 5, is_prompt=True) for slot in range(6, 9)]
    with stepping("bfloat16", "float32") as steps:
        decode, mixed = launches(steps, decodes), launches(steps, decodes + prompts)
        assert decode == launches(steps, decodes[:1]) and mixed == launches(steps, [decodes[0], prompts[0]])
    assert decode[:2] == ["step_conv", "step_scan"] and len(decode) <= 4
    assert "fused_states_bf16" in mixed and len(mixed) <= 17


def test_drafts_take_no_more_launches():
    with stepping("bfloat16", "bfloat16", drafts=2) as steps:
        names = launches(steps, [Row([1, 2, 3], 3, 9), Row([4, 5, 6], 2, 9, accepted=2)])
    assert names[:2] == ["varlen_conv", "varlen_scan"] and len(names) <= 4


@pytest.mark.parametrize(("pattern", "is_refused"), [("M*EM-", True), ("M*-", False)])
def test_nemotron_is_refused_only_with_experts(pattern, is_refused):
    model_config = small_model("nemotron_h", hybrid_override_pattern=pattern).config
    model_config.architectures = ["NemotronHForCausalLM"]
    config = rig.engine_config(model_config, dtype="bfloat16")
    with rig.one_rank(config):
        if is_refused:
            with pytest.raises(ValueError, match=r"\(NemotronHForCausalLM\) has Nemotron's ungated squared-ReLU"):
                rig.new_mixer(config, **SIZES)
        else:
            assert rig.new_mixer(config, **SIZES).A.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [({"enable_prefix_caching": True}, "pass --no-enable-prefix-caching"), ({"drafts": 2}, "leave out --speculative")],
)
def test_what_only_a_hybrid_gets_is_refused_without_attention(options, message):
    plain, hybrid = (
        rig.engine_config(rig.mamba2_config(**SIZES)),
        rig.engine_config(rig.hybrid_config(**SIZES), **options),
    )
    for config in (plain, hybrid):
        with rig.one_rank(config):
            assert type(rig.new_mixer(config, **SIZES)).__module__ == "mamba2_npu.vllm.layers"
    config = rig.engine_config(rig.mamba2_config(**SIZES), **options)
    with rig.one_rank(config), pytest.raises(ValueError, match=f"without attention on an NPU; {message}"):
        rig.new_mixer(config, **SIZES)


def test_a_convolution_state_with_its_channels_first_is_refused(monkeypatch):
    config = rig.engine_config(rig.mamba2_config(**SIZES))
    monkeypatch.setattr("mamba2_npu.vllm.layers.is_conv_state_dim_first", lambda: True)
    with rig.one_rank(config), pytest.raises(ValueError, match="LAYOUT=DS on an NPU; set it to SD"):
        rig.new_mixer(config, **SIZES)
