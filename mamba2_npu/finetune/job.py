"""Runs a recipe, or resumes the run that its output folder holds."""

import dataclasses
import math
import os
from contextlib import ExitStack
from typing import Any

import torch
from transformers import IntervalStrategy, PreTrainedTokenizerBase
from transformers.utils import logging

from ..chat.template import DEFAULT_CHAT_TEMPLATE
from ..hf.checkpoints.adapters import name_classes
from ..hf.checkpoints.hub import find_commit
from ..hf.checkpoints.sources import checked_source, repository
from ..hf.loading import byte_tokenizer, load_tokenizer
from ..hf.merging import load_merged
from ..hf.tokenizers.saving import save_tokenizer
from ..nn.parallel import context_parallel
from ..utils.atomic import move_into_place
from . import migration
from .arguments import RecipeArguments, training_arguments
from .data import Data, Sources, open_data
from .folder import MERGED, RunFolder, manifest_of_model
from .identity import run_identity
from .lora import base_name, lora_config
from .memory import refuse_too_large
from .model import Inputs, build_model
from .outline import outlined_model, refuse_quantized
from .processes import on_main, say
from .recipe import Recipe
from .report import bigram_loss, plot_losses, print_results
from .sequences import counted
from .sharding import ShardedTrainer, refuse_mixed_dtypes
from .tokenizer import build_tokenizer, end_of_turn, set_default_thinking, stop_at
from .trainer import RecipeTrainer


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def _pinned(recipe: Recipe, folder: RunFolder) -> Recipe:
    """The recipe with a hub model's commit: the one that the run started on, or else the revision's present one."""
    if recipe.model is None or os.path.exists(source := checked_source(recipe.model)):
        return recipe
    stored = folder.started_run().get("recipe", {})
    commit = stored.get("revision") if stored.get("model") == recipe.model else None
    if commit is None or recipe.revision != stored["requested_revision"]:
        commit = find_commit(repository(source), {"revision": recipe.revision}).resolved
    return recipe.model_copy(update={"revision": commit})


def _prepare(
    recipe: Recipe, revision: str | None, folder: RunFolder, tokenizer: PreTrainedTokenizerBase, processes: int
) -> dict[str, Any]:
    """`revision` is the one that was asked for, before it was pinned."""
    sources = Sources(recipe)
    stored = recipe.model_dump() | {"requested_revision": revision, "lenient": False}
    manifest = folder.claim(run_identity(recipe, sources.digests(), processes), stored)
    if manifest["status"] != "finished" and not folder.tokens.exists():
        lenient = manifest["recipe"].get("lenient", True)  # a run of release 0.2 gets the tokens that it had
        sources.tokenize(tokenizer, folder.fresh_staging(), lenient)
        move_into_place(folder.staging, folder.tokens)
    return manifest


def _set_intervals(args: RecipeArguments, recipe: Recipe, data: Data, resuming: bool) -> int:
    """Set the evaluation and logging intervals, and return the number of steps."""
    steps = recipe.max_steps or math.ceil(recipe.epochs * data.train.steps)
    args.eval_steps = math.ceil(recipe.eval_steps * (steps if recipe.eval_steps < 1 else 1))
    if "logging_steps" not in recipe.trainer:
        args.logging_steps = min(max(steps // 100, 1), 50)
    if data.held_out is not None:
        args.eval_strategy = IntervalStrategy.STEPS
        args.eval_on_start = not resuming
    return steps


def _describe(model: torch.nn.Module, args: RecipeArguments, data: Data, steps: int) -> None:
    total = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    processes = (
        f", {args.world_size} processes with {'FSDP2' if args.sharded else 'DDP'}" if args.world_size > 1 else ""
    )
    if args.context_parallel > 1:
        processes += f", each row split over {args.context_parallel}"
    say(f"Model: {total:,} parameters, {trained:,} trained, in {precision} on {args.device.type}{processes}")
    say(
        f"Plan: {counted(steps, 'step')} of {counted(data.train.rows_per_step, 'row')}, which is"
        f" {steps / data.train.steps:,.2f} x {data.describe_targets()}"
    )


def _results(trainer: RecipeTrainer, data: Data, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    history = trainer.state.log_history
    results: dict[str, Any] = {
        "steps": trainer.state.global_step,
        "tokens_per_second": round(trainer.bar.tokens_per_second),
        "counts": {part: dataclasses.asdict(counts) for part, counts in data.counts.items()},
        "repeated_held_out": data.repeated,
    }
    if data.labels:
        results["labels"] = data.labels
    if data.held_out is not None:
        losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
        results |= {"loss_before": losses[0], "loss_after": losses[-1]}
        if accuracies := [entry["eval_accuracy"] for entry in history if "eval_accuracy" in entry]:
            results |= {"accuracy_before": accuracies[0], "accuracy_after": accuracies[-1]}
        elif tokenizer.get_vocab() == byte_tokenizer().get_vocab():
            results["bigram_loss"] = bigram_loss(data.train, data.held_out, len(tokenizer))
    return results


def _train(
    recipe: Recipe,
    args: RecipeArguments,
    folder: RunFolder,
    tokenizer: PreTrainedTokenizerBase,
    new_tokens: list[int],
    adapts_to_chats: bool,
) -> dict[str, Any]:
    """adapts_to_chats: whether chats set the result's stop token, and whether it thinks by default."""
    data = open_data(folder.tokens, recipe, args.groups)
    say("\n".join(data.describe()))
    has_chats = any(counts.chats for counts in data.counts.values())
    if has_chats and not tokenizer.chat_template:
        tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
    if data.counts["train"].chats and adapts_to_chats:
        set_default_thinking(tokenizer, data.thinking)
    checkpoint = on_main(folder.checkpoint_to_resume)
    steps = _set_intervals(args, recipe, data, resuming=checkpoint is not None)
    inputs = Inputs(tokenizer, new_tokens, data.labels)
    outlined_model(recipe, inputs, args.dtype, lambda text: None)  # refuses what cannot be adapted or split
    model = build_model(recipe, inputs, checkpoint, args)
    if has_chats and adapts_to_chats:
        stop_at(model, end_of_turn(tokenizer))
    if args.context_parallel > 1:
        context_parallel(model, torch.distributed.new_subgroups(args.context_parallel)[0])
    _describe(model, args, data, steps)
    trainer = (ShardedTrainer if args.sharded else RecipeTrainer)(
        model,
        recipe=recipe,
        folder=folder,
        data=data,
        args=args,
        processing_class=tokenizer,
    )
    trainer.try_saving()
    if checkpoint is not None:
        say(f"Resuming from {checkpoint}")

    with trainer.saving_on_signals():
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        trainer.bar.close()
        if trainer.stopped_by:
            say(f"Saved at step {trainer.state.global_step}. Run the same command again to go on")
            raise Interrupted(trainer.stopped_by)
        trainer.save_model(str(on_main(folder.fresh_staging)))

        def publish() -> dict[str, Any]:
            results = _results(trainer, data, tokenizer)
            trainer.state.save_to_json(str(folder.staging / "trainer_state.json"))
            plot_losses(trainer.state.log_history, folder.staging / "loss.png")
            folder.publish(results)
            return results

        return on_main(publish)


def _merge(folder: RunFolder) -> None:
    if not folder.has_merged():
        model = load_merged(folder.path)
        if labels := manifest_of_model(str(folder.path))["results"].get("labels"):
            name_classes(model.config, labels)  # older adapters do not record them
        model.save_pretrained(folder.fresh_staging())
        save_tokenizer(load_tokenizer(folder.path), folder.staging)
        folder.publish_merged()
    say(f"The merged model is in {folder.path / MERGED}")


def finetune(recipe: Recipe) -> dict[str, Any]:
    """Train to the end, or report on a finished run. Returns the results, which are also in run.json."""
    args = training_arguments(recipe)
    if recipe.lora is not None:
        lora_config(recipe)  # report a wrong key before the data is tokenized
    if recipe.fsdp and not args.sharded:
        say("One process has nothing to shard: start several with torchrun or accelerate launch to use FSDP")
    folder, revision = RunFolder(recipe.output_dir, say), recipe.revision
    recipe = on_main(lambda: _pinned(recipe, folder))
    is_old = on_main(lambda: migration.is_needed(folder))
    tokenizer, new_tokens = migration.original_tokenizer(recipe) if is_old else build_tokenizer(recipe)
    if on_main(lambda: (folder.manifest() or {}).get("status")) != "finished":
        refuse_quantized(recipe, args.sharded)
        refuse_mixed_dtypes(recipe, args, tokenizer)
        refuse_too_large(recipe, args, tokenizer)
    with ExitStack() as cleanup:
        if logging.is_progress_bar_enabled():  # transformers' own bars would break up ours
            logging.disable_progress_bar()
            cleanup.callback(logging.enable_progress_bar)
        on_main(lambda: cleanup.enter_context(folder.locked()))
        prepare = migration.migrate if is_old else _prepare
        manifest = on_main(lambda: prepare(recipe, revision, folder, tokenizer, args.groups))
        if manifest["status"] == "finished":
            say("This run has already finished")
            if recipe.lora is not None:  # the base has been recognised by its content, and may have moved
                on_main(lambda: folder.point_adapter_at(base_name(recipe)))
        elif is_old:
            say(migration.NOTICE)
            recipe = migration.original_recipe(recipe)
        results = manifest.get("results") or _train(recipe, args, folder, tokenizer, new_tokens, not is_old)
        print_results(results)
        say(f"The {'model' if recipe.lora is None else 'adapter'} is in {folder.path}, with its loss plot, loss.png")
        if recipe.merge:
            on_main(lambda: _merge(folder))
        on_main(folder.remove_scratch)
    return results
