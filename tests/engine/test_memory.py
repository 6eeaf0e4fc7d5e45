"""The memory plan's arithmetic, which needs no device."""

import copy
import random
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, NemotronHConfig

from mamba2_npu import Mamba2ForCausalLM, quantize
from mamba2_npu.backends.memory import RUNTIME_BYTES, DoesNotFit
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.engine.memory import Footprint, Limits, Plan
from mamba2_npu.hf import fit
from tests.hf.tiny import save_state_spaces

from .support import HYBRIDS, hybrid, tiny_model

GIB = 2**30
NPU = SimpleNamespace(type="npu")  # torch knows the device only with torch_npu
CLASSES = Mamba2ForCausalLM, AutoModelForCausalLM
NEMOTRON_3_NANO = {
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    **dict(vocab_size=131072, hidden_size=2688, max_position_embeddings=262144, dtype="bfloat16"),
    **dict(mamba_num_heads=64, mamba_head_dim=64, ssm_state_size=128, n_groups=8),
    **dict(num_attention_heads=32, num_key_value_heads=2, head_dim=128),
    **dict(n_routed_experts=128, num_experts_per_tok=6),
    **dict(moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712),
}


@pytest.fixture
def checked(monkeypatch):
    """The footprint and the memory beside the weights that loading a folder would find."""

    def run(folder, free, limits=None, dtype="auto", kind=None):
        def check(model, left):
            seen.append((Footprint.of(model, Decoder(model)), left))
            (limits or Limits()).check(model, left)

        seen = []
        monkeypatch.setattr(fit, "free_bytes", lambda device: int(free))
        fit.check_checkpoint(str(folder), None, CLASSES, dtype, kind, NPU, check)
        return seen[0]

    return run


@pytest.fixture
def nemotron(tmp_path):
    """A config without weights."""
    NemotronHConfig(**NEMOTRON_3_NANO).save_pretrained(tmp_path)
    return tmp_path


def test_nemotron_3_nano_in_bf16_gets_a_working_plan_on_a_64_gb_card(checked, nemotron):
    free = 60.96 * GIB - RUNTIME_BYTES
    footprint, left = checked(nemotron, free)
    assert (free - left) / GIB == pytest.approx(58.82, abs=0.005) and footprint.page == 64 * 6 * 2**10
    plan = footprint.plan(Limits(), left)
    assert footprint.bytes(plan) <= left and plan.piece_length >= 128 and plan.cache_bytes >= footprint.entry
    assert plan.kv_cache_bytes // (6 * 2**10) >= 8 * 8192
    assert [footprint.plan(Limits(), size).verified_rows for size in (left, 30 * GIB)] == [0, 32]


def test_a_refusal_names_what_would_fit(checked, nemotron):
    with pytest.raises(DoesNotFit, match=r"58.82 GiB in bfloat16. The model would fit with quantize='int4' \(1"):
        checked(nemotron, 29 * GIB)
    with pytest.raises(DoesNotFit, match=r"in float32. The model would fit with a 16-bit dtype \(58.82 GiB\) or quan"):
        checked(nemotron, 64 * GIB, dtype="float32")
    with pytest.raises(DoesNotFit, match="No smaller type of weights would fit"):
        checked(nemotron, 8 * GIB)
    with pytest.raises(DoesNotFit, match=r"max_batch=64 needs .* fit with max_batch=\d+\. .*quantize='int8'") as error:
        checked(nemotron, 60 * GIB, Limits(64))
    most = int(re.search(r"fit with max_batch=(\d+)", str(error.value))[1])
    checked(nemotron, 60 * GIB, Limits(most))
    with pytest.raises(DoesNotFit):
        checked(nemotron, 60 * GIB, Limits(most + 1))


@pytest.mark.parametrize("family", ["mamba2", "state-spaces", *HYBRIDS])
def test_a_config_gives_the_sizes_of_the_loaded_model(checked, tmp_path, family):
    model = hybrid(family) if family in HYBRIDS else tiny_model(torch.float32, tie_word_embeddings=True)
    if family == "state-spaces":
        save_state_spaces(model, tmp_path)
    else:
        model.save_pretrained(tmp_path)
    weights = sum(weight.nbytes for weight in model.parameters())
    assert checked(tmp_path, GIB) == (Footprint.of(model, Decoder(model)), GIB - weights)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_weights_count_in_the_groups_that_they_will_have(checked, tmp_path, kind):
    model = tiny_model(torch.float32, hidden_size=256)
    model.save_pretrained(tmp_path / "float")
    quantize(copy.deepcopy(model), kind).save_pretrained(tmp_path / "short")
    quantize(model, f"{kind}-npu").save_pretrained(tmp_path / "long")
    left = checked(tmp_path / "float", GIB, kind=kind)[1]
    assert checked(tmp_path / "float", GIB, kind=f"{kind}-npu")[1] == checked(tmp_path / "long", GIB)[1] == left
    assert checked(tmp_path / "short", GIB, kind=kind)[1] == checked(tmp_path / "short", GIB)[1] < left


@pytest.mark.parametrize(("page", "max_positions"), [(0, None), (2**16, None), (2**16, 100), (2**16, 2**17)])
def test_each_limit_is_obeyed_or_refused_and_a_plan_never_exceeds_the_free_memory(page, max_positions):
    footprint = Footprint(2**20, page, 2**20 + 99, 2**18, page // 4, 512, 999, max_positions, page // 64)
    chance, refused = random.Random(0), 0
    for _ in range(200):
        given = (chance.choice([None, None, int(2 ** chance.uniform(*bits))]) for bits in ((0, 13), (0, 30), (16, 30)))
        limits, free = Limits(chance.randint(1, 32), *given), int(2 ** chance.uniform(22, 34))
        try:
            plan = footprint.plan(limits, free)
        except DoesNotFit as error:
            refused += 1
            remedies = str(error).partition("it would fit with")[2]
            for name, value in re.findall(r"(\w+)=(\d+)", remedies):
                footprint.plan((Limits() if "left out" in remedies else limits)._replace(**{name: int(value)}), free)
        else:
            assert footprint.bytes(plan) <= free and plan.kv_cache_bytes >= page and plan.cache_bytes >= 0
            assert all(asked in (None, value) for asked, value in zip(limits, plan[:4], strict=True))
    assert 20 < refused < 180


def test_a_cpu_has_fixed_defaults():
    footprint = Footprint(2**20, 2**10, 2**20, 2**18, 2**9, 512, 999, 2**20)
    assert footprint.plan(Limits(), None) == Plan(8, 256, 33 * 2**20, 4 * GIB, 24)
