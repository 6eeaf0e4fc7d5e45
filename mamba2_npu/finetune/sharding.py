"""FSDP2 under Trainer, with checkpoints that a run on any number of processes can resume."""

import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from .lora import tied_parameters
from .processes import gathered, on_main
from .trainer import RecipeTrainer


def _gemms(layer: nn.Module) -> list[nn.Module]:
    return [part for name, part in layer.named_modules() if type(part) is nn.Linear or name.endswith(".experts")]


def shard(model: nn.Module, args: Any) -> None:
    """Shard the main process's weights, a layer at a time. The other processes may hold meta tensors."""
    mesh, tied = init_device_mesh(args.device.type, (args.world_size,)), tied_parameters(model)
    is_cast = args.dtype != torch.float32 and not isinstance(model, PeftModel)  # LoRA's base is in 16 bits already
    policy = MixedPrecisionPolicy(args.dtype, torch.float32, cast_forward_inputs=False)
    layers = next(module for name, module in model.named_modules() if name.endswith(".layers"))
    # All uses of a tied weight must be in one FSDP group, so layers that share weights stay with the root.
    for module in [*(layer for layer in layers.children() if tied.isdisjoint(layer.parameters())), model]:
        for p in [p for p in module.parameters() if not isinstance(p, DTensor)]:
            full = torch.empty(p.shape, dtype=p.dtype, device=args.device)
            torch.distributed.broadcast(full if p.is_meta else full.copy_(p.detach()), src=0)
            torch.utils.swap_tensors(p, nn.Parameter(full, p.requires_grad))
        reshard = args.reshard_after_forward and module is not model
        # Only GEMMs' weights travel in 16 bits, to which autocast rounds them anyway. A_log, D and dt_bias must not.
        for part in _gemms(module) if is_cast and module is not model else ():
            fully_shard(part, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy)
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)


class ShardedTrainer(RecipeTrainer):
    """Shards with torch's own API, because accelerate runs DDP in place of FSDP on CPUs."""

    optimizer: Any

    def __init__(self, model: PreTrainedModel | PeftModel, *, args: Any, **kwargs: Any) -> None:
        shard(model, args)
        options = args.accelerator_config  # accumulating unreduced gradients would keep them whole on every device
        options.gradient_accumulation_kwargs = (options.gradient_accumulation_kwargs or {}) | {"sync_each_batch": True}
        with patch_environment(accelerate_use_fsdp="false"):  # or `accelerate launch` would shard the model again
            super().__init__(model, args=args, **kwargs)
        self.is_distributed_loading_by_transformers = True  # Trainer's flag for a model that arrives sharded

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = resume_from_checkpoint
        if self._checkpoint:  # Trainer would load the full optimiser state onto each device, so it gets a copy without
            large = shutil.ignore_patterns(OPTIMIZER_NAME, "*.safetensors")
            copy = on_main(self.folder.fresh_staging) / "resumed"
            resume_from_checkpoint = str(on_main(lambda: shutil.copytree(self._checkpoint, copy, ignore=large)))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = super().create_scheduler(*args, **kwargs)
        if self._checkpoint:
            saved = torch.load(Path(self._checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True, mmap=True)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            for index, state in saved["state"].items():
                p = parameters[index]
                moments = {key: x for key, x in state.items() if isinstance(x, Tensor) and x.shape == p.shape}
                state.update({key: distribute_tensor(x, p.device_mesh, p.placements) for key, x in moments.items()})
            self.optimizer.load_state_dict(saved)
            scheduler.load_state_dict(torch.load(Path(self._checkpoint, SCHEDULER_NAME), weights_only=True))
        return scheduler

    def _gather_on_main(self, values: dict[str, Any]) -> dict[str, Any]:
        """Full CPU tensors in the main process, and None in the others. Tied weights stay one tensor."""
        full = {}
        for key, value in {id(value): value for value in values.values()}.items():
            value = gathered(value.detach()).cpu() if isinstance(value, Tensor) else value
            full[key] = value if self.args.should_save else None
        return {name: full[id(value)] for name, value in values.items()}

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, state_dict=self._gather_on_main(self.model.state_dict(keep_vars=True)))

    def finish_checkpoint(self, staged: Path) -> None:
        saved = self.optimizer.state_dict()
        saved["state"] = {index: self._gather_on_main(state) for index, state in saved["state"].items()}
        on_main(lambda: torch.save(saved, staged / OPTIMIZER_NAME))  # Trainer wrote only the main process's shards
        super().finish_checkpoint(staged)
