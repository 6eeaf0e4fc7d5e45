"""What each rank of `test_context_parallel` runs. It compares its slice with a whole run of its own."""

import copy
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from mamba2_npu import context_parallel
from mamba2_npu.nn import mixer
from tests.block.blocks import make_block, make_input, make_state
from tests.closeness import assert_close
from tests.conftest import Target
from tests.hf.tiny import tiny_model, tokens

LENGTH = 23
# Uneven slices, one of them shorter than the convolution.
BOUNDS = {2: [0, 9, LENGTH], 3: [0, 9, 11, LENGTH]}
# In row 0 a document ends on a rank's edge. Row 1 has one document over all ranks, and in row 2 a slice is all padding.
SEQ_IDX = torch.tensor([[0] * 4 + [1] * 5 + [2] * 12 + [3] * 2, [5] * LENGTH, [0] * 8 + [1] * 15])
MASK = torch.tensor([[1] * LENGTH, [0, 1] * 11 + [0], [1] * 9 + [0] * 3 + [1] * 11])
POSITIONS = torch.stack(
    [torch.cat([torch.arange(n) + 2 for n in row.unique_consecutive(return_counts=True)[1]]) for row in SEQ_IDX]
)


def mine():
    return slice(None), slice(*BOUNDS[dist.get_world_size()][dist.get_rank() :][:2])


def summed(gradients):
    for gradient in (gradients := [each.clone() for each in gradients]):
        dist.all_reduce(gradient)
    return gradients


def check_block(backend, packed, masked, with_state, **options):
    whole = make_block(Target("cpu", backend), bias=True, ngroups=2, **options)
    split = context_parallel(copy.deepcopy(whole))
    x, weights = make_input(whole, 3, LENGTH), torch.randn(3, LENGTH, 16)
    state = make_state(whole, 3) if with_state else None
    if with_state and packed:
        state.seq_idx = torch.tensor([0, 4, 0])
    results = []
    for block, part, share in ((whole, ..., 1), (split, mine(), 1 / dist.get_world_size())):
        output = block(x[part], MASK[part] if masked else None, SEQ_IDX[part] if packed else None, state=state)
        y, after = output if with_state else (output, ())
        loss = (y * weights[part]).sum() + share * sum(each.sin().sum() for each in after)
        results.append((y, after, torch.autograd.grad(loss, [x, *block.parameters(), *(state or ())])))
    (y, after, gradients), (my_y, my_after, my_gradients) = results
    assert_close([my_y, my_after, summed(my_gradients)], [y[mine()], after, gradients], times=2)


def check_model(wrapper, documents, **options):
    whole, ids = tiny_model(use_bias=True).train(), tokens(3, LENGTH)
    split = context_parallel(copy.deepcopy(whole), dist.group.WORLD)
    if wrapper == "checkpointing":
        split.activation_checkpointing_enable()
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*split.backbone.layers, split):
            fully_shard(module, mesh=mesh)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100), "attention_mask": MASK}
    inputs |= {documents: SEQ_IDX if documents == "seq_idx" else POSITIONS}
    expected = whole(**inputs)
    model = DistributedDataParallel(split) if wrapper == "ddp" else split
    output = model(**{key: value[mine()] for key, value in inputs.items()}, **options)
    expected.loss.backward()
    output.loss.backward()
    gradients = [each.grad.full_tensor() if wrapper == "fsdp" else each.grad for each in split.parameters()]
    if wrapper not in ("ddp", "fsdp"):
        gradients = [each / dist.get_world_size() for each in summed(gradients)]
    assert_close([output.loss, gradients], [expected.loss, [each.grad for each in whole.parameters()]], times=2)
    if output.logits is not None:
        assert_close(output.logits[MASK[mine()] == 1], expected.logits[mine()][MASK[mine()] == 1], times=2)


def check_traffic():
    block, sizes = context_parallel(make_block(Target("cpu", "auto"))), []
    for length in (8, 200):
        with (
            patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        ):
            block(make_input(block, 1, length), seq_idx=torch.arange(length)[None] // 7).sum().backward()
        sizes.append(
            [call.args[1].numel() for call in gather.mock_calls] + [call.args[0].numel() for call in reduce.mock_calls]
        )
    assert sizes[0] == sizes[1] and len(sizes[0]) == 5


def check_a_nan_stays_in_its_document():
    block, x = context_parallel(make_block(Target("cpu", "auto"))), torch.randn(3, LENGTH, 16)
    clean = block(x[mine()], seq_idx=SEQ_IDX[mine()])
    x[0, 8] = torch.nan
    others = ((SEQ_IDX != 1) | (torch.arange(3)[:, None] > 0))[mine()]
    assert_close(block(x[mine()], seq_idx=SEQ_IDX[mine()])[others], clean[others])


def main(rank, ranks, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    for backend in ("cpu", "portable"):
        for packed, masked, with_state in (
            (False, False, False),
            (True, False, False),
            (False, True, True),
            (True, True, True),
        ):
            check_block(backend, packed, masked, with_state)
    check_block("cpu", True, True, True, d_conv=1, d_ssm=16, D_has_hdim=True, dt_limit=(0.05, 0.1))
    with patch.object(mixer, "segment_length", lambda *_: 4):
        check_block("cpu", False, False, False)
        check_block("cpu", True, True, True)
        check_model("ddp", "seq_idx")
    check_model("alone", "position_ids")
    check_model("checkpointing", "seq_idx", skip_logits=True)
    check_model("fsdp", "position_ids", skip_logits=True)
    check_traffic()
    check_a_nan_stays_in_its_document()
    dist.destroy_process_group()
