"""A script as people write them for a GPU. `test_cuda.py` runs it where there is none."""

import io
import pickle
import sys
import threading

import torch
from mamba_ssm import Mamba2
from torch import nn


def train():
    torch.cuda.set_device(0)
    torch.cuda.manual_seed_all(0)
    model = nn.Sequential(Mamba2(8, 4, headdim=4, device="cuda"), nn.Linear(8, 8).cuda()).to(torch.device("cuda:0"))
    x = torch.randn(2, 5, 8).cuda(non_blocking=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for scaler in (torch.cuda.amp.GradScaler(4.0), torch.GradScaler("cuda", 4.0), torch.GradScaler(init_scale=4.0)):
        optimizer.zero_grad()
        with torch.cuda.amp.autocast():
            y = model(x)
        losses.append(y.float().square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
    torch.cuda.synchronize()
    assert y.dtype == torch.float16 and losses[-1] < losses[0]
    with torch.autocast("cuda", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
    print(y.device.type, torch.cuda.is_available(), flush=True)


def scripted(x):
    return x + torch.ones(2, device=x.device)


def use_the_rest():
    x = torch.ones(2, pin_memory=True).pin_memory()
    made = [x.to(0), x.to(device="cuda:1"), x.new_ones(2, device="cuda"), torch.cuda.FloatTensor([1, 1])]
    made.append(x.double().type("torch.cuda.FloatTensor"))
    with torch.device("cuda"):
        made.append(torch.ones(2))
    thread = threading.Thread(target=lambda: made.append(torch.ones(2, device="cuda")))
    thread.start()
    thread.join()
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    made.append(torch.load(file, map_location="cuda:0"))
    file.seek(0)
    made.append(torch.load(file, map_location=lambda storage, location: storage.cuda(0)))
    made += [x.new(2, device="cuda").fill_(1), torch.range(1, 1, device="cuda").repeat(2)]
    assert len(made) == 11 and all(torch.equal(each, x) and each.dtype == x.dtype for each in made)
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert torch.rand(1, generator=generator, device="cuda") == torch.rand(1, generator=torch.manual_seed(1))
    state, drawn = torch.cuda.get_rng_state(), torch.rand(1, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.rand(1, device="cuda") == drawn
    assert 0 < torch.cuda.mem_get_info()[0] < torch.cuda.get_device_properties(0).total_memory

    start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(), torch.cuda.Stream()
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream), torch.cuda.nvtx.range("copy"):
        x.record_stream(torch.cuda.default_stream(x.device))
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.init()
    torch.cuda.ipc_collect()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_max_memory_cached()
    torch.cuda.reset_accumulated_memory_stats()
    assert "No CUDA memory" in torch.cuda.memory_summary(abbreviated=True)
    assert start.elapsed_time(end) > 0 == torch.cuda.max_memory_allocated() and torch.cuda.get_device_name() == "CPU"

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    layer = nn.Linear(2, 2).cuda(0)
    assert torch.equal(nn.parallel.DistributedDataParallel(layer, device_ids=[0])(x), layer(x))
    torch.distributed.destroy_process_group()

    # What looks at torch's functions still knows them.
    with torch.device("meta"):
        assert torch.ones(2).is_meta
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    assert isinstance(torch.default_generator, torch.Generator)
    assert nn.LazyLinear(3).cuda().to("cuda", torch.float64)(x.double()).shape == (3,)
    assert torch.jit.script(scripted)(x).tolist() == [2, 2]
    assert torch.compile(lambda x: scripted(x.to(x.device)), backend="eager", fullgraph=True)(x).tolist() == [2, 2]


if __name__ == "__main__":
    train()
    if sys.argv[1:] == ["everything"]:
        use_the_rest()
        child = torch.multiprocessing.get_context("spawn").Process(target=train)
        child.start()
        child.join()
