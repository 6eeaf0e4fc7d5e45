"""FSDP2 under Trainer, with checkpoints that a run on any number of processes can resume."""

from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from .trainer import RecipeTrainer


def _rekeyed(saved: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """An optimiser's state dict with the parameter keys of `groups`: FSDP's are names, a plain optimiser's indices."""
    pairs = list(zip(saved["param_groups"], groups, strict=True))
    keys = {old: new for have, want in pairs for old, new in zip(have["params"], want["params"], strict=True)}
    return {
        "state": {keys[key]: value for key, value in saved["state"].items()},
        "param_groups": [have | {"params": want["params"]} for have, want in pairs],
    }


class ShardedTrainer(RecipeTrainer):
    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._fsdp_plugin = kwargs["fsdp_plugin"]
        return super()._build_accelerator_args(**kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # On CPUs accelerate drops the plugin without a word, and runs DDP.
        self.accelerator.state.fsdp_plugin = self._fsdp_plugin
        self.accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.is_fsdp_enabled = True
        # FSDP's own mixed precision would round A_log, D and dt_bias with the rest, so autocast is used instead.
        self._fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy()

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Any:
        return self.accelerator.autocast()

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if state_dict:  # gathering makes a copy for each name of a tied weight
            first_names: dict[int, str] = {}
            for name, parameter in self.model.named_parameters(remove_duplicate=False):
                if name in state_dict:
                    state_dict[name] = state_dict[first_names.setdefault(id(parameter), name)]
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = self.optimizer
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = get_optimizer_state_dict(self.model, optimizer.optimizer, options=options)
        if self.args.should_save:
            torch.save(_rekeyed(whole, optimizer.state_dict()["param_groups"]), Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert checkpoint is not None
        optimizer = self.optimizer.optimizer
        named_groups: Any = get_optimizer_state_dict(self.model, optimizer)["param_groups"]
        whole = {}
        if self.args.should_save:
            saved = torch.load(Path(checkpoint, OPTIMIZER_NAME), map_location="cpu", weights_only=True)
            whole = _rekeyed(saved, named_groups)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(self.model, optimizer, whole, options=options)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
