"""One of the processes under torchrun. It makes several runs, because starting a process takes longer than a run."""

import gc
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from mamba2_npu.finetune import model
from mamba2_npu.finetune.job import Interrupted
from mamba2_npu.finetune.trainer import RecipeTrainer
from mamba2_npu.quantization import QuantizedWeight

from .runs import signal_during_step, train


def bytes_held(weight):
    parts = (weight.packed, weight.scales) if type(weight) is QuantizedWeight else (weight.detach(),)
    return sum((part.to_local() if isinstance(part, DTensor) else part).untyped_storage().nbytes() for part in parts)


def observed_run(rank, interrupt_at=None, refused=False, **options):
    seen = {"dtypes": set(), "outcome": "finished", "longest": 0, "loaded": False}
    start, load = RecipeTrainer.train, model.load_trained

    def watched_load(*args):
        seen["loaded"] = True
        return load(*args)

    def watched(trainer, *args, **kwargs):
        for mixer in (module for module in trainer.model.modules() if hasattr(module, "A_log")):
            mixer.register_forward_hook(look)
        seen["held"] = sum(map(bytes_held, trainer.model.parameters()))
        output = start(trainer, *args, **kwargs)
        state = trainer.optimizer.state.values()
        seen["sharded"] = all(isinstance(p, DTensor) for p in trainer.optimizer.param_groups[0]["params"]) and all(
            x.to_local().numel() < x.numel() for moments in state for x in moments.values() if x.dim()
        )
        return output

    def look(module, args, output):
        seen["longest"] = max(seen["longest"], output.shape[1])
        seen["dtypes"].add(" ".join(str(x.dtype) for x in (module.A_log, module.D, module.dt_bias, output)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "load_trained", watched_load)
        patch.setattr(RecipeTrainer, "train", watched)
        if interrupt_at and rank == 1:
            signal_during_step(patch, interrupt_at)
        try:
            train(**options)
        except Interrupted:
            seen["outcome"] = "interrupted"
        except Exception as error:
            if not refused:
                raise
            seen["outcome"] = str(error)
    return seen | {"dtypes": sorted(seen["dtypes"])}


if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    plan, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    seen = {name: observed_run(rank, **options) for name, options in json.loads(plan.read_text()).items()}
    plan.with_name(f"seen-by-{rank}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
