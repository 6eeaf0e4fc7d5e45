"""What each rank runs for converted models. It compares its slice with a whole run of its own."""

import copy
from datetime import timedelta
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from mamba2_npu import context_parallel, convert
from tests.closeness import assert_close
from tests.hf.test_convert_mamba1 import pair
from tests.hf.tiny import scramble, tiny_hybrid, tokens

from .ranks import LENGTH, MASK, POSITIONS, SEQ_IDX, mine, summed

ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
ROPE = {"position_embedding_type": "rope", "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
# On 2 or on 3 ranks, some have fewer heads than ranks, and some a key head that two ranks read unequally.
MODELS = {
    "bamba": lambda: tiny_hybrid("bamba", z_loss_coefficient=0.1, num_attention_heads=1, num_key_value_heads=1),
    "falcon_h1": lambda: tiny_hybrid("falcon_h1", num_attention_heads=9, num_key_value_heads=3),
    "granite": lambda: tiny_hybrid("granite", num_local_experts=4, num_attention_heads=4, **ROUTED, **ROPE),
    "nemotron_h": lambda: tiny_hybrid(
        "nemotron_h",
        hybrid_override_pattern="M*EM",
        num_attention_heads=8,
        n_routed_experts=4,
        moe_intermediate_size=8,
        moe_shared_expert_intermediate_size=8,
    ),
    "zamba2": lambda: tiny_hybrid("zamba2", layers_block_type=["mamba", "hybrid", "hybrid"]),
    "mamba2": lambda: tiny_hybrid("mamba2"),
    "jamba": lambda: pair("jamba", num_experts=4, **ROUTED)[0],
    "falcon_mamba": lambda: pair("falcon_mamba")[0],
}
LAYOUTS = {
    "dense": {},
    "padded": {"attention_mask": MASK},
    "offset": {"position_ids": 2 * torch.arange(LENGTH)[None] + 5},
    "positions": {"position_ids": POSITIONS},
    "packed": {"attention_mask": MASK, "seq_idx": SEQ_IDX},
}


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def check_model(family, layout, *features, part=None, **options):
    whole, ids, part = convert(MODELS[family]()).train(), tokens(3, LENGTH), part or mine()
    if "lora" in features:
        experts = {"granite": ["experts.gate_up_proj"], "nemotron_h": ["experts.down_proj"]}.get(family)
        config = peft.LoraConfig(r=2, target_modules=r".*\.(in|q|k|v)_proj", target_parameters=experts)
        whole = scramble(peft.get_peft_model(whole, config)).train()
    split = context_parallel(copy.deepcopy(whole))
    if "checkpointing" in features:
        split.activation_checkpointing_enable()
    if "fsdp" in features:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*(split.base_model.layers if family != "zamba2" else ()), split):  # its layers share weights
            fully_shard(module, mesh=mesh)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)} | LAYOUTS[layout]
    model = DistributedDataParallel(split) if "ddp" in features else split
    expected = whole(**inputs, **options, use_cache=False)
    output = model(**{key: value[part] for key, value in inputs.items()}, **options)
    expected.loss.backward()
    output.loss.backward()
    loss, gradients = output.loss.detach(), [each.grad for each in trained(split)]
    if "fsdp" in features:
        gradients = [each.full_tensor() for each in gradients]
    elif "num_items_in_batch" in options:
        loss, *gradients = summed([loss, *gradients])
    elif "ddp" not in features:
        gradients = [each / dist.get_world_size() for each in summed(gradients)]
    assert_close(loss, expected.loss)
    assert_close(gradients, [each.grad for each in trained(whole)], times=10, floor=1e-3)
    if expected.get("aux_loss") is not None:
        assert_close(output.aux_loss, expected.aux_loss)
    if output.logits is not None:
        real = inputs.get("attention_mask", ids)[part] != 0
        assert_close(output.logits[real], expected.logits[part][real], times=2)


def check_without_labels():
    whole, ids = convert(MODELS["granite"]()), tokens(3, LENGTH)
    split, expected = context_parallel(copy.deepcopy(whole)), whole(ids, attention_mask=MASK)
    aux_loss, logits, *_ = split(ids[mine()], MASK[mine()], return_dict=False)
    real = MASK[mine()] == 1
    assert_close([aux_loss, logits[real]], [expected.aux_loss, expected.logits[mine()][real]], times=2)
    hidden = context_parallel(copy.deepcopy(whole.model))(ids[mine()]).last_hidden_state
    assert_close(hidden, whole.model(ids).last_hidden_state[mine()], times=2)
    with torch.autocast("cpu"):
        assert_close(split(ids[mine()], labels=ids[mine()]).loss, whole(ids, labels=ids).loss, torch.bfloat16)


def check_that_only_the_keys_which_are_read_are_sent():
    model = context_parallel(convert(MODELS["nemotron_h"]()))
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        model(tokens(1, 5)).logits.sum().backward()
    heads = 8 + 2 * {2: 2, 3: 4}[dist.get_world_size()]  # of three ranks, the middle one reads both key heads
    assert exchange.call_count == 4 and exchange.mock_calls[0].args[1].numel() == 5 * heads * model.config.head_dim


def check_that_all_ranks_refuse_together():
    model = context_parallel(convert(MODELS["bamba"]()))
    with pytest.raises(ValueError, match="expected a slice of the same rows"):
        model(torch.ones(1 + dist.get_rank(), 4, dtype=torch.long))


def main(rank, ranks, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), ranks, rank)
    for family in MODELS:
        for layout in LAYOUTS:
            check_model(family, layout)
        check_model(family, "packed", "lora", "checkpointing", "ddp", skip_logits=True)
        check_model(family, "positions", "fsdp", "checkpointing", skip_logits=True)
    for family in ("bamba", "granite"):
        check_model(family, "packed", num_items_in_batch=7)
    one_token_each = (slice(None), slice(rank, rank + 1 if rank < ranks - 1 else None))
    check_model("falcon_h1", "packed", part=one_token_each)
    check_without_labels()
    check_that_only_the_keys_which_are_read_are_sent()
    check_that_all_ranks_refuse_together()
    dist.destroy_process_group()
