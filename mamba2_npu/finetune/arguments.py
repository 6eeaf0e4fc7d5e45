"""Turns a recipe into TrainingArguments."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import TrainingArguments

from ..backends.precision import lacks_bf16
from ..hf.loading import pick_device
from ..utils.dtypes import torch_name
from .recipe import Recipe, check_arguments

_HCCL_SECONDS = 1836  # how long HCCL lets a process wait for the others, unless it is told otherwise
# A recipe's `trainer` key may set any other argument. These would break the loss, saving or resuming.
_UNSUPPORTED = (
    "auto_find_batch_size",
    "data_seed",
    "dataloader_persistent_workers",
    "deepspeed",
    "enable_jit_checkpoint",
    "eval_delay",
    "gradient_checkpointing",
    "hub_token",
    "ignore_data_skip",
    "label_smoothing_factor",
    "load_best_model_at_end",
    "parallelism_config",
    "push_to_hub",
    "resume_from_checkpoint",
    "save_on_each_node",
    "save_only_model",
    "save_steps",
    "save_total_limit",
)


@dataclass
class RecipeArguments(TrainingArguments):
    sharded: bool = False  # in place of `fsdp`, which would have accelerate shard the model
    reshard_after_forward: bool = True
    context_parallel: int = 1

    @property
    def groups(self) -> int:
        """How many groups of processes have rows of their own."""
        return self.world_size // self.context_parallel

    @property
    def dtype(self) -> torch.dtype:
        """That of the GEMMs, and of frozen weights."""
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    @property
    def place_model_on_device(self) -> bool | None:
        """Shards are on their device already."""
        return False if self.sharded else None

    @property
    def n_gpu(self) -> int:
        """With several GPUs and no launcher, Trainer would multiply the batch size and use DataParallel."""
        return min(super().n_gpu, 1)


class Devices(NamedTuple):
    """What a run would have, which need not be on this machine. kind: a device's type. dtype: that of its GEMMs."""

    kind: str
    number: int
    dtype: torch.dtype
    sharded: bool
    reshard_after_forward: bool


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _check_context_parallel(slices: int, processes: int) -> None:
    if processes % slices:
        raise ValueError(
            f"context_parallel is {slices}, so the number of processes must be a multiple of that, and"
            f" not {processes}; start them with torchrun --nproc-per-node {slices}"
        )


def _sharding(recipe: Recipe, processes: int) -> dict[str, Any]:
    given = recipe.trainer.get("fsdp_config", {})
    if given not in ({}, {"reshard_after_forward": True}, {"reshard_after_forward": False}):
        raise ValueError(f"trainer.fsdp_config is {given!r}; expected only reshard_after_forward: true or false")
    launched = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    for option in ("fsdp_offload_params", "fsdp_activation_checkpointing", "fsdp_ignored_modules"):
        if launched and os.environ.get(option.upper(), "false").lower() != "false":
            raise ValueError(f"accelerate's {option} is unsupported; to save memory, use --activation-checkpointing")
    sharded = (recipe.fsdp or launched) and processes > 1
    if sharded and recipe.trainer.get("optim") == "adafactor":
        raise ValueError("trainer.optim is adafactor, which cannot update sharded weights; leave out that or fsdp")
    return {"sharded": sharded, "fsdp_config": None, **given}


def _precision(recipe: Recipe, on_cpu: bool, has_bf16: bool) -> str:
    if recipe.precision == "auto":
        return "fp32" if on_cpu else "bf16" if has_bf16 else "fp16"
    if on_cpu and recipe.precision == "fp16":
        raise ValueError("precision fp16 needs an NPU or a GPU; use bf16 or fp32 on a CPU")
    if recipe.precision == "bf16" and not has_bf16:
        raise ValueError("precision is bf16, which this chip lacks; use fp16 or fp32")
    return recipe.precision


def _for_npu(recipe: Recipe, precision: str) -> dict[str, str]:
    """The defaults that an NPU needs. It also tells HCCL the timeout, which that reads when its group is made."""
    if (timeout := recipe.trainer.get("ddp_timeout", 0)) > _HCCL_SECONDS:
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(int(timeout)))
    if precision != "fp16":
        return {}
    # torch_npu's scaler cannot call torch's fused optimisers, and its fused AdamW would not skip a step that overflows.
    if recipe.trainer.get("optim") == "adamw_torch_fused":
        raise ValueError("trainer.optim is adamw_torch_fused, which cannot train in fp16 on an NPU; use adamw_torch")
    return {"optim": "adamw_torch"}


def planned_devices(recipe: Recipe, number: int) -> Devices:
    """An NPU or GPU that this machine lacks is taken to have bf16."""
    _check_context_parallel(recipe.context_parallel, number)
    present = pick_device()
    kind = present.type if recipe.device == "auto" else recipe.device
    precision = _precision(recipe, kind == "cpu", kind != present.type or not lacks_bf16(present))
    sharding = _sharding(recipe, number)
    dtype = getattr(torch, torch_name(precision))
    return Devices(kind, number, dtype, sharding["sharded"], sharding.get("reshard_after_forward", True))


def training_arguments(recipe: Recipe) -> RecipeArguments:
    """Creating the arguments also joins the launcher's process group."""
    device = pick_device(None if recipe.device == "auto" else recipe.device)
    on_cpu, precision = device.type == "cpu", _precision(recipe, device.type == "cpu", not lacks_bf16(device))
    same_names = {"learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "seed", "eval_steps"}
    fixed = recipe.model_dump(include=same_names | {"gradient_accumulation_steps", "activation_checkpointing"}) | {
        "output_dir": os.path.expanduser(recipe.output_dir),
        "num_train_epochs": recipe.epochs,
        "max_steps": recipe.max_steps or -1,
        "per_device_train_batch_size": recipe.batch_size,
        "per_device_eval_batch_size": recipe.batch_size,
        "use_cpu": on_cpu,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "fsdp": None,
        "report_to": recipe.report_to or "none",
        "eval_strategy": "no",  # switched on later, if any data is held out
        "eval_on_start": False,
        "save_strategy": "no",  # RecipeTrainer decides when to save
        "train_sampling_strategy": "sequential",  # BatchRows shuffles
        "average_tokens_across_devices": True,
        "logging_nan_inf_filter": False,
        "prediction_loss_only": True,
        "remove_unused_columns": False,
        "label_names": ["labels"],
    }
    check_arguments(recipe.trainer, TrainingArguments, "trainer")
    for key in recipe.trainer:
        if key in fixed or key in _UNSUPPORTED:
            raise ValueError(f"trainer.{key} cannot be set: it follows from the recipe's own keys, or is unsupported")
    defaults = dict(adam_beta2=0.95, logging_first_step=True, dataloader_pin_memory=not on_cpu, disable_tqdm=False)
    options: dict[str, Any] = (
        defaults
        | (_for_npu(recipe, precision) if device.type == "npu" else {})
        | recipe.trainer
        | fixed
        | _sharding(recipe, launched_processes())
    )
    args = RecipeArguments(**options, context_parallel=recipe.context_parallel)
    _check_context_parallel(args.context_parallel, args.world_size)
    return args
