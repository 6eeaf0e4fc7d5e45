"""FSDP2 under Trainer, with checkpoints that a run on any number of processes can resume."""

import shutil
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..hf.checkpoints.base_record import remember_rounding
from ..quantization import QuantizedWeight
from .arguments import RecipeArguments
from .broadcast import broadcast_buffers, broadcast_parameters
from .lora import tied_parameters
from .outline import stored_outline
from .processes import gathered, on_main
from .recipe import Recipe
from .trainer import RecipeTrainer


def refuse_mixed_dtypes(recipe: Recipe, args: RecipeArguments, tokenizer: PreTrainedTokenizerBase) -> None:
    """Before torch 2.8, all weights that FSDP2 gathers together need one dtype, even the frozen ones."""
    if not args.sharded or recipe.lora is None or torch.__version__ >= "2.8":
        return
    stored = stored_outline(recipe, args.dtype, tokenizer)
    if args.dtype != torch.float32 or (stored is not None and stored.quantize):
        raise ValueError(
            f"LoRA on a 16-bit or quantized base needs torch 2.8 or later for fsdp, and this is {torch.__version__};"
            " upgrade it, leave out fsdp, or train on a float base with --precision fp32"
        )


def units(model: nn.Module) -> list[nn.Module]:
    """The modules whose weights are gathered together, in order. The last is the model, for all other weights."""
    tied = tied_parameters(model)
    layers = next(module for name, module in model.named_modules() if name.endswith(".layers"))
    # All uses of a tied weight must be in one FSDP group, so what Zamba2's layers share stays with the root.
    parts = ([layer] if tied.isdisjoint(layer.parameters()) else layer.children() for layer in layers.children())
    return [*(part for part in chain(*parts) if tied.isdisjoint(part.parameters())), model]


def cast_modules(model: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """Those whose fp32 weights are gathered in 16 bits. LoRA's base is in 16 bits already.

    They are the GEMMs, whose weights autocast rounds anyway. A_log, D and dt_bias must not be rounded.
    """
    if dtype == torch.float32 or isinstance(model, PeftModel):
        return []
    inner = ((name, part) for unit in units(model)[:-1] for name, part in unit.named_modules() if name)
    return [part for name, part in inner if type(part) is nn.Linear or name.endswith(".experts")]


class _Codes(nn.Module):
    """A quantised weight's words and scales as two flat parameters, which FSDP shards and gathers like any other."""

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.owner = (weight,)  # in a tuple, or it would become a parameter of this module
        for name in ("packed", "scales"):
            part = getattr(weight, name)
            # In older releases of torch, FSDP shards only floats. It copies their bits.
            self.register_parameter(name, nn.Parameter(part.flatten().view(torch.float16), requires_grad=False))
            setattr(weight, name, part.new_zeros(()).expand(part.shape))

    def lend(self, *_: object) -> None:
        """Point the weight at the gathered codes. As with a float weight, they have memory only while the unit runs."""
        (weight,) = self.owner
        for name, gathered_part in self.named_parameters():
            part = getattr(weight, name)
            setattr(weight, name, gathered_part.view(part.dtype).view(part.shape))


def shard(model: nn.Module, args: Any) -> None:
    """Shard the main process's weights, a layer at a time. The other processes may hold meta tensors."""
    mesh = init_device_mesh(args.device.type, (args.world_size,))
    cast = set(cast_modules(model, args.dtype))
    policy = MixedPrecisionPolicy(args.dtype, torch.float32, cast_forward_inputs=False)
    if isinstance(model, PeftModel):
        on_main(lambda: remember_rounding(model.get_base_model()))
    broadcast_buffers(model, args.device)
    quantized: set[Any] = set()
    for module in units(model):
        own: list[Tensor] = [p for p in module.parameters() if not isinstance(p, DTensor) and p not in quantized]
        broadcast_parameters(own, args.device)
        if weights := [p for p in own if isinstance(p, QuantizedWeight)]:
            quantized.update(weights)
            module.add_module("codes", nn.ModuleList(codes := list(map(_Codes, weights))))
            for each in codes:
                module.register_forward_pre_hook(each.lend)  # FSDP puts its own hook first
        reshard = args.reshard_after_forward and module is not model
        for part in [part for part in module.modules() if part in cast and module is not model]:
            fully_shard(part, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy)
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard, ignored_params=quantized)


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
        state = self.model.state_dict(keep_vars=True)
        if isinstance(self.model, PeftModel):  # beside what is trained, PEFT may save the embeddings and the head
            vocabulary = self.model.get_input_embeddings(), self.model.get_output_embeddings()
            kept = {p for module in vocabulary if module is not None for p in module.parameters()}
            state = {name: p for name, p in state.items() if isinstance(p, DTensor) and (p.requires_grad or p in kept)}
        super().save_model(output_dir, state_dict=self._gather_on_main(state))

    def finish_checkpoint(self, staged: Path) -> None:
        saved = self.optimizer.state_dict()
        saved["state"] = {index: self._gather_on_main(state) for index, state in saved["state"].items()}
        on_main(lambda: torch.save(saved, staged / OPTIMIZER_NAME))  # Trainer wrote only the main process's shards
        super().finish_checkpoint(staged)
