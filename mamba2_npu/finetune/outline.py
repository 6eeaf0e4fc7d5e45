"""A run's model without its weights, from the configs alone. It shows what the run must refuse, and how large it is."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from ..decoder.reader import Checked
from ..hf import Mamba2ForCausalLM, convert
from ..hf.checkpoints.adapters import Adapter
from ..hf.checkpoints.checkpoint import Checkpoint
from ..hf.checkpoints.sources import checked_source
from ..hf.checkpoints.streamed import encoding_of
from ..hf.fit import Outline, outline
from ..nn.mixer import RECURRENCE_PARAMETERS
from ..nn.parallel import check_splittable
from .lora import Say, add_adapters
from .model import Inputs, classifier, new_trained_model, weights_dtype
from .recipe import Recipe


def _first_base(recipe: Recipe) -> tuple[str, str | None, str | None]:
    """The model under any adapters, its revision, and the type that those adapters have it quantised to."""
    assert recipe.model is not None
    source, revision, kind, seen = checked_source(recipe.model), recipe.revision, None, set()
    while (adapter := Adapter.at(source, {"revision": revision})) is not None:
        if source in seen:
            raise ValueError(f"{source} is in a circle of adapters that name each other as their base")
        seen.add(source)
        (source, revision), kind = adapter.base(), kind or adapter.quantized_kind
    return source, revision, kind


def refuse_quantized(recipe: Recipe, sharded: bool) -> None:
    if recipe.model is None:
        return
    source, revision, kind = _first_base(recipe)
    checkpoint = Checkpoint(source, {"revision": revision})
    is_foreign = checkpoint.quantization and checkpoint.stored_as is None
    is_quantized = kind or is_foreign or _has_codes(checkpoint)
    if is_quantized and source != checked_source(recipe.model):
        raise ValueError(
            f"{recipe.model} is an adapter on a quantized base, so it cannot be trained further; merge it first, with "
            "--merge on the run that made it"
        )
    for option, applies in {
        "needs lora": is_quantized and recipe.lora is None,
        "cannot use fsdp, which shards only the weights that we read ourselves": is_foreign and sharded,
        "cannot use merge": is_foreign and recipe.merge,
    }.items():
        if applies:
            raise ValueError(f"{recipe.model} is quantized, so the run {option}")


def _has_codes(checkpoint: Checkpoint) -> bool:
    """A GGUF file may hold only floats."""
    return checkpoint.stored_as is not None and any(map(encoding_of, checkpoint.tensors(torch.float32).values()))


def stored_outline(recipe: Recipe, dtype: torch.dtype, tokenizer: PreTrainedTokenizerBase) -> Outline | None:
    """The model that the run starts from. None for one that another library has quantised."""
    if recipe.model is None:
        assert recipe.architecture is not None
        with torch.device("meta"):
            return Outline(new_trained_model(recipe.architecture, tokenizer), dtype)
    source, revision, kind = _first_base(recipe)
    return outline(source, revision, (Mamba2ForCausalLM, AutoModelForCausalLM), dtype, recipe.quantize or kind)


def outlined_model(recipe: Recipe, inputs: Inputs, dtype: torch.dtype, say: Say) -> nn.Module | None:
    """What `build_model` would give, with floats for the quantised weights. dtype: that of the run's GEMMs."""
    dtype = weights_dtype(recipe, dtype)
    if (stored := stored_outline(recipe, dtype, inputs.tokenizer)) is None:
        return None
    model: Checked = stored.model if isinstance(stored.model, Mamba2ForCausalLM) else convert(stored.model)
    with torch.device("meta"):
        if len(inputs.tokenizer) > model.config.vocab_size:
            model.resize_token_embeddings(len(inputs.tokenizer), mean_resizing=False)
        if inputs.labels:
            model = classifier(model, inputs.labels, lora=False)
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(torch.float32 if name.endswith(RECURRENCE_PARAMETERS) else dtype)
        if recipe.lora is not None:
            model = add_adapters(model, recipe, inputs.new_tokens, say)
    if recipe.context_parallel > 1:
        check_splittable(model)
    return model
