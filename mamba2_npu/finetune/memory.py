"""Whether a run fits on its device, before any data or weight is read."""

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..backends.memory import DoesNotFit, free_bytes, size_text
from ..hf.fit import weight_bytes
from .arguments import RecipeArguments
from .outline import stored_outline
from .recipe import Recipe


def _trained_bytes(model: nn.Module, args: RecipeArguments) -> int:
    """Of fp32 weights, their gradients and AdamW's two moments. Another optimiser may keep less."""
    copies = 4 if args.optim in ("adamw_torch", "adamw_torch_fused") else 2
    return 4 * copies * sum(weight.numel() for weight in model.parameters())


def refuse_too_large(recipe: Recipe, args: RecipeArguments, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise `DoesNotFit`, with what would fit. It leaves out activations and adapters, so a refusal is certain."""
    if (free := free_bytes(args.device)) is None or (stored := stored_outline(recipe, args.dtype, tokenizer)) is None:
        return

    def frozen_bytes(quantize: str | None) -> int:
        return weight_bytes(stored.model, args.dtype, quantize, args.device, stored.packed)

    is_full = recipe.lora is None
    total = _trained_bytes(stored.model, args) if is_full else frozen_bytes(stored.quantize)
    if (share := total // (args.world_size if args.sharded else 1)) <= free:
        return
    remedies = [] if not free else [f"--fsdp on at least {-(-total // free)} devices"]
    if recipe.model is not None:
        kinds = [stored.quantize] if stored.packed else [None, "int8", "int4"]
        for kind in kinds:
            if (size := frozen_bytes(kind)) <= free:
                options = ["lora"] * is_full + [f"--quantize {kind}"] * (kind is not None and not stored.packed)
                remedies.append(f"{' and '.join(options)} ({size_text(size)})")
    what = "weights, gradients and optimiser state" if is_full else "frozen weights"
    advice = f"They would fit with {', or '.join(remedies)}" if remedies else "No smaller type of weights would fit"
    raise DoesNotFit(
        f"the run does not fit on {args.device}, which has {size_text(free)} for it: its {what} take "
        f"{size_text(share)}, before any activations. {advice}"
    )
