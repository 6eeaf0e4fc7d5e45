"""Shows what a recipe would train on, without training."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import psutil
from transformers import TrainingArguments

from ..backends.memory import RUNTIME_BYTES, size_text
from ..utils.dtypes import SHORT_NAMES
from .arguments import Devices, planned_devices
from .data import Data, Sources, open_data
from .lora import lora_config
from .model import Inputs, weights_dtype
from .outline import outlined_model, refuse_quantized, stored_outline
from .packing import collator
from .plan import plan_memory
from .recipe import Recipe, check_arguments
from .sequences import counted
from .tokenizer import build_tokenizer

ROWS = 3
TOKENS_AT_EACH_END = 150  # of a longer stretch of trained or untrained tokens


def marked(tokenizer: Any, ids: list[int], learned: list[bool]) -> str:
    """The text, with the trained tokens between ⟦ and ⟧."""
    text = ""
    for is_learned, pairs in itertools.groupby(zip(ids, learned, strict=True), lambda pair: pair[1]):
        run, edge = [token for token, _ in pairs], TOKENS_AT_EACH_END
        ends = [run] if len(run) <= 2 * edge else [run[:edge], run[-edge:]]
        shown = f" … {len(run) - 2 * edge:,} tokens … ".join(map(tokenizer.decode, ends))
        text += f"⟦{shown}⟧" if is_learned else shown
    return text


def _print_memory(recipe: Recipe, inputs: Inputs, data: Data, devices: Devices) -> None:
    stored = stored_outline(recipe, weights_dtype(recipe, devices.dtype), inputs.tokenizer)
    if stored is None or (model := outlined_model(recipe, inputs, devices.dtype, print)) is None:
        print("The memory is not known before loading, since another library has quantised the model")
        return
    slices = recipe.context_parallel  # the last of them has a chat's answer, and so the loss's memory
    batch = collator(data.labels, slices - 1, slices)(data.train.longest(recipe.batch_size))
    on_cpu = devices.kind == "cpu"
    runtime = psutil.Process().memory_info().rss if on_cpu else RUNTIME_BYTES
    plan = plan_memory(stored, model, batch, recipe, devices)
    parts = {
        "weights": plan.weights,
        "optimiser state": plan.optimizer,
        "activations and gradients": plan.step,
        "layers that FSDP2 gathers": plan.gathered,
        "Python and its libraries" if on_cpu else "the device's runtime": runtime,
        "the allocator's gaps": plan.gaps,
    }
    (rows, length), kind = batch["input_ids"].shape, {"cuda": "GPU"}.get(devices.kind, devices.kind.upper())
    where = f"the {kind}" if devices.number == 1 else f"each of {devices.number} {kind}s"
    precision = SHORT_NAMES[str(devices.dtype).removeprefix("torch.")]
    passes = f"{counted(rows, 'row')} of {counted(length, 'token')} in {precision}"
    print(f"\nMemory on {where}: {size_text(sum(parts.values()))}, for {passes}")
    print(*(f"{size_text(size):>12}  {name}" for name, size in parts.items() if size), sep="\n")
    host = plan.host + (runtime if on_cpu else 0)
    if not on_cpu or host > sum(parts.values()):
        print(f"While it loads or saves, the first process needs up to {size_text(host)} of the host's memory")


def preview(recipe: Recipe, processes: int = 1) -> None:
    """Check all the data, and print its first rows, its counts and the memory for a run on that many processes.

    No weights are read, and nothing is written into the output folder.
    """
    check_arguments(recipe.trainer, TrainingArguments, "trainer")
    if recipe.lora is not None:
        lora_config(recipe)
    devices = planned_devices(recipe, processes)
    tokenizer, new_tokens = build_tokenizer(recipe)
    refuse_quantized(recipe, devices.sharded)
    with tempfile.TemporaryDirectory() as folder:
        Sources(recipe).tokenize(tokenizer, Path(folder))
        data = open_data(Path(folder), recipe, 1)
        for number, index in enumerate(sorted(data.train.indices)[:ROWS], 1):
            row = data.train.sequences[int(index)]
            ids, learned = row["input_ids"].tolist(), row["learned"].tolist()
            if data.labels:
                print(f"Row {number}: {len(ids):,} tokens\n{marked(tokenizer, ids, [False] * len(ids))}")
                print(f"Label: ⟦{row['label']}⟧\n")
            else:
                print(f"Row {number}: {len(ids):,} tokens, of which the {sum(learned):,} in ⟦ ⟧ are trained")
                print(marked(tokenizer, ids, learned), end="\n\n")
        print(*data.describe(), f"An epoch has {data.describe_targets()}", sep="\n")
        _print_memory(recipe, Inputs(tokenizer, new_tokens, data.labels), data, devices)
