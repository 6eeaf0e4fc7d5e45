"""transformers' Trainer, with atomic checkpoints, a stop at the first non-finite step and an exact held-out loss."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import DistributedDataParallelKwargs
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel, PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks
from transformers.utils import GENERATION_CONFIG_NAME

from ..hf.checkpoints.base_record import record_base
from ..hf.model.loss import IGNORED, summed_cross_entropy
from ..hf.tokenizers.saving import save_tokenizer
from ..nn.weight_decay import takes_weight_decay
from ..quantization import QuantizedWeight
from ..upstream import ResumesLoadedModel
from .data import Data
from .folder import RunFolder
from .packing import SharedRows, collator
from .processes import gathered, on_main
from .recipe import Recipe
from .report import ProgressBar, perplexity

_FURTHER_LOSSES = ("output_router_logits", "z_loss_coefficient")  # the config's keys that add one


@contextmanager
def _without_z_loss(model: nn.Module) -> Iterator[None]:
    """Bamba has no argument for that."""
    owners = [vars(module) for module in model.modules() if "z_loss_coefficient" in vars(module)]
    coefficients = [owner["z_loss_coefficient"] for owner in owners]
    for owner in owners:
        owner["z_loss_coefficient"] = 0
    try:
        yield
    finally:
        for owner, coefficient in zip(owners, coefficients, strict=True):
            owner["z_loss_coefficient"] = coefficient


def _save_weights(model: PreTrainedModel | PeftModel, folder: Path, state_dict: Any) -> None:
    """The generation config is written apart: PEFT leaves it out, and transformers refuses some that it has loaded."""
    base: Any = model
    options = {"state_dict": state_dict}
    if isinstance(model, PeftModel):
        base = model.get_base_model()
        has_new_rows = getattr(model.active_peft_config, "trainable_token_indices", None)  # and nothing else changed
        vocabulary = base.get_input_embeddings(), base.get_output_embeddings()
        if has_new_rows or any(type(getattr(module, "weight", None)) is QuantizedWeight for module in vocabulary):
            options["save_embedding_layers"] = False
    if not base.can_generate():
        model.save_pretrained(str(folder), **options)
        return
    config, base.generation_config = base.generation_config, GenerationConfig()
    try:
        model.save_pretrained(str(folder), **options)
    finally:
        base.generation_config = config
    config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


@dataclass
class _DdpOptions(DistributedDataParallelKwargs):
    init_sync: bool = True  # an argument of DDP that accelerate does not list


class _Hooks(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed run would keep its checkpoint's intervals

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        rows = self.trainer.data.train
        rows.shuffle(epoch=state.global_step // rows.steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.finish_step()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.finish_checkpoint(Path(args.output_dir, f"checkpoint-{state.global_step}"))


class RecipeTrainer(ResumesLoadedModel, Trainer):
    """The model must already hold the weights of any checkpoint that `train` resumes."""

    model: Any
    processing_class: Any

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        *,
        args: Any,
        recipe: Recipe,
        folder: RunFolder,
        data: Data,
        **kwargs: Any,
    ) -> None:
        args.ddp_find_unused_parameters = False  # an expert without tokens gets a gradient of zeros
        self.data, slices = data, args.context_parallel
        self._correct = torch.zeros(1, device=args.device)  # a classifier's right answers
        self._has_further_losses = any(getattr(model.config, key, None) for key in _FURTHER_LOSSES)
        kwargs["data_collator"] = collator(data.labels, args.process_index % slices, slices, self._has_further_losses)
        if data.labels:
            kwargs["compute_loss_func"] = self._classifier_loss
        for name, rows in (("train_dataset", data.train), ("eval_dataset", data.held_out)):
            kwargs[name] = rows and SharedRows(rows, recipe.batch_size, slices)
        # Trainer writes this into the config, which is saved. Each step switches the cache off itself.
        args.use_cache = getattr(model.config, "use_cache", False)
        super().__init__(model, args, callbacks=[_Hooks(self)], **kwargs)
        # `build_model` has sent the weights already, which DDP could not do with quantised ones.
        options = vars(self.accelerator.ddp_handler) | {"init_sync": getattr(model, "is_quantized", False)}
        self.accelerator.ddp_handler = _DdpOptions(**options | {"gradient_as_bucket_view": True})
        # Integrations that upload checkpoints must run after the hook that moves them into place.
        for integration in get_reporting_integration_callbacks(args.report_to):
            self.add_callback(self.pop_callback(integration) or integration)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.bar = ProgressBar()
        self.add_callback(self.bar)
        self.recipe, self.folder = recipe, folder
        self.stopped_by: int | None = None
        self._signal = 0
        self._step_totals = torch.zeros(2, device=self.args.device)  # this process's loss and tokens
        self._saved_at = time.monotonic()
        self._save_due, self._prune_due = False, True

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if takes_weight_decay(name, parameter)]

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = inputs | {"use_cache": False} | ({} if self.data.labels else {"skip_logits": True})
        if not self._has_further_losses:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # Given a divisor, the model would add these further losses in full in every pass on every device.
        targets = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][:, 1:]
        share = (targets != IGNORED).sum() / torch.as_tensor(num_items_in_batch).clamp(min=1)
        if not model.training and getattr(self.model.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # a perplexity is of the tokens alone
        return super().compute_loss(model, inputs) * share * self.args.world_size

    def _classifier_loss(self, outputs: Any, labels: Tensor, num_items_in_batch: Any) -> Tensor:
        """The model's own loss is a batch's mean, which would depend on how a step's rows are divided."""
        self._correct += (outputs.logits.argmax(-1) == labels).sum()
        return summed_cross_entropy(outputs.logits, labels) / num_items_in_batch

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._step_totals[0] += loss / self.args.world_size
        self._step_totals[1] += inputs["input_ids"].numel()
        if self.accelerator.sync_gradients:  # the step's last backward pass has run
            self._check_step()
        return loss

    def _check_step(self) -> None:
        """Before the update, all processes agree on whether the step is finite, and whether to save or stop."""
        overdue = time.monotonic() - self._saved_at > 60 * self.recipe.save_minutes
        status = torch.cat([self._step_totals, self._step_totals.new_tensor([self._signal, overdue])])
        losses, tokens, signals, overdues = zip(*self.accelerator.gather(status[None]).tolist(), strict=True)
        self._step_totals.zero_()
        if not math.isfinite(sum(losses)):
            self._abort(f"the loss is {sum(losses)} at step {self.state.global_step + 1}")
        if not self.args.fp16:  # fp16's loss scaler skips non-finite gradients by design
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            if not math.isfinite(norm := float(gathered(nn.utils.get_total_norm(gradients)))):
                self._abort(f"the gradients' norm is {norm} at step {self.state.global_step + 1}")
        if self._prune_due:  # the newest checkpoint has given a finite step, so older ones can go
            on_main(lambda: self.folder.prune_checkpoints(self.recipe.keep_checkpoints))
            self._prune_due = False
        self.stopped_by = int(max(signals)) or None
        self._save_due = any(overdues)
        self.bar.record(sum(losses), sum(tokens))

    def finish_step(self) -> None:
        step, control = self.state.global_step, self.control
        if step >= self.state.max_steps:  # no checkpoint here: Trainer would resume from it past the end
            self.stopped_by = None
            control.should_log = True
        else:
            control.should_save = bool(self.stopped_by) or self._save_due or step % self.recipe.save_steps == 0
        if self.stopped_by:
            control.should_training_stop = True
            control.should_evaluate = False  # a launcher or scheduler soon kills a process that it has signalled
        if control.should_save:  # Trainer writes into output_dir, where a kill would leave half a checkpoint
            self.args.output_dir = str(on_main(self.folder.fresh_staging))

    def _abort(self, problem: str) -> NoReturn:
        good = [path for step, path in self.folder.checkpoints().items() if step < self.state.global_step]
        advice = f"the last good checkpoint is {good[-1]}" if good else "there is no earlier checkpoint"
        raise FloatingPointError(f"{problem}, so training stopped; {advice}. A lower --learning-rate may help")

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Trainer averages the batches' losses. With one divisor for all batches, that is the mean over tokens."""
        rows: Any = self.data.held_out
        with torch.no_grad(), _without_z_loss(self.model):
            return self.compute_loss(model, inputs, num_items_in_batch=rows.targets / rows.steps), None, None

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self._correct.zero_()
        with torch.random.fork_rng(devices=[]):  # a data loader draws a seed, which would change later dropout masks
            metrics = super().evaluate(*args, **kwargs)
        if not math.isfinite(metrics["eval_loss"]):
            self._abort(f"the held-out loss is {metrics['eval_loss']} after step {self.state.global_step}")
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "eval_loss" in logs and self.data.labels:
            rows: Any = self.data.held_out
            logs["eval_accuracy"] = self.accelerator.gather(self._correct).sum().item() / rows.targets
        elif "eval_loss" in logs:
            logs["eval_perplexity"] = perplexity(logs["eval_loss"])
        super().log(logs, start_time)

    def save_model(self, output_dir: Any = None, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
        """Write the model or adapter with its tokenizer. Every checkpoint and the final result are written here."""
        trained = (p.detach() for p in self.model.parameters() if p.requires_grad)
        finite = [(p.to_local() if isinstance(p, DTensor) else p).isfinite().all() for p in trained]
        if not self.accelerator.gather(torch.stack(finite).all().float()[None]).all():
            self._abort(f"the weights are not finite after step {self.state.global_step}")
        if self.args.should_save:
            _save_weights(self.model, Path(output_dir), state_dict)
            staged = Path(output_dir)
            destination = self.folder.path / staged.relative_to(self.folder.staging)
            record_base(staged, destination, self.model)
            save_tokenizer(self.processing_class, output_dir)

    def try_saving(self) -> None:
        """Whatever would make the last save fail should do so before the first step."""
        staging = on_main(self.folder.fresh_staging)
        try:
            self.save_model(str(staging))
        except (ValueError, OSError, SafetensorError) as error:
            raise ValueError(f"the result could not be saved, so training has not started: {error}") from error
        on_main(self.folder.fresh_staging)

    def finish_checkpoint(self, staged: Path) -> None:
        self.accelerator.wait_for_everyone()
        on_main(lambda: self.folder.add_checkpoint(staged))
        self.args.output_dir = str(self.folder.path)
        self._saved_at, self._prune_due = time.monotonic(), True

    @contextmanager
    def saving_on_signals(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM saves after the current step and stops. A second signal stops at once."""
        first_at = math.inf

        def handle(number: int, frame: Any) -> None:
            nonlocal first_at
            if time.monotonic() - first_at > 1:  # a launcher forwards the same key press within a second
                raise KeyboardInterrupt
            self._signal, first_at = number, time.monotonic()
            self.bar.silence(b"\nSaving after this step. Press Ctrl-C again to stop without saving\n")

        handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, handle) for number in handled}
        try:
            yield
        finally:
            self.bar.close()
            for number, handler in previous.items():
                signal.signal(number, handler)
