"""Tiny Nemotron checkpoints with a head for multi-token prediction, and that head in transformers' own layers."""

from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from mamba2_npu.decoder.batch import Batch, Chunk
from mamba2_npu.decoder.cache import Cache
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.hf.mtp import empty_head, read_mtp_head
from tests.quantization.models import float_model


@torch.no_grad()
def model_and_head(often_right=False, **changes):
    """often_right: the layers only nudge the embeddings, so that the last token mostly decides the next. The head,
    whose layers are as weak, then guesses many, but not all, of the greedy tokens.
    """
    torch.manual_seed(0)  # a fixture of a whole module comes before each test's own seed
    model = float_model("nemotron_h", num_nextn_predict_layers=1, tie_word_embeddings=False, **changes)
    head, generator = empty_head(model.config).eval(), torch.Generator().manual_seed(1)
    head.layers[0].config._attn_implementation = "sdpa"
    for name, tensor in head.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator) * tensor.shape[-1] ** -0.5
        tensor.copy_(1 + noise if name.endswith("norm.weight") else noise)
    if often_right:
        model.model.embeddings.weight.normal_(generator=generator)
        for name, weight in (*model.named_parameters(), *head.named_parameters()):
            weight *= (
                0.01 if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight", "down_proj")) else 1
            )
        first = head.layers[0]
        first.enorm.weight.fill_(1)
        first.eh_proj.weight.mul_(0.06).add_(torch.eye(*first.eh_proj.weight.shape))
        head.layers[-1].final_layernorm.weight.copy_(model.model.norm_f.weight)
    return model, head


def stored_form(head):
    """Files have each expert by itself."""
    tensors = {}
    for name, tensor in head.state_dict(prefix="mtp.").items():
        if tensor.dim() == 3:
            path, _, projection = name.rpartition(".")
            tensors |= {f"{path}.{index}.{projection}.weight": each.clone() for index, each in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors


def save_with_head(folder, often_right=False, **changes):
    """Returns the model and the head that the folder holds."""
    model, head = model_and_head(often_right, **changes)
    model.save_pretrained(folder)
    model.config.save_pretrained(folder)  # a save says that there is no head
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(tensors | stored_form(head), path, {"format": "pt"})
    return model, head


def head_states(model, head, hidden, following):
    first = head.layers[0]
    x = first.eh_proj(torch.cat([first.enorm(model.model.embeddings(following)), first.hnorm(hidden)], -1))
    for layer in head.layers:
        x = layer(x)
    return head.layers[-1].final_layernorm(x)


@torch.no_grad()
def expected_logits(model, head, text):
    """[T - 1, V]: row t is for the token at t + 2."""
    ids = torch.tensor([text])
    return model.lm_head(head_states(model, head, model.model(ids).last_hidden_state[:, :-1], ids[:, 1:]))[0]


@torch.no_grad()
def draft_logits(model, text, capture=None, decoded=3):
    """The same from the loaded model's own head in the decoder. The last tokens come singly, perhaps in graphs."""
    decoder = Decoder(model, mtp=read_mtp_head(model))
    cache, rows = Cache(decoder.specs, 2, decoder.device), []
    cache.reserve(3, 3)
    bounds = [0, *range(len(text) - 1 - decoded, len(text))]
    for start, end in pairwise(bounds):
        now, following = (
            Batch.of([Chunk(text[start + i : end + i], 1, start, [2, 0])], decoder.device) for i in (0, 1)
        )
        hidden = decoder(now, cache.layers)

        def draft(hidden=hidden, following=following):
            return decoder.logits(decoder.mtp(hidden, following, cache.layers))

        rows.append((capture(draft).replay() if capture and start else draft()).float().cpu().clone())
    return torch.cat(rows)


@torch.no_grad()
def expected_drafts(model, head, text, count):
    """The head's guesses after the text, each from its own state for the one before."""
    ids = torch.tensor([text])
    hidden = model.model(ids).last_hidden_state[:, :-1]
    for _ in range(count):
        state = head_states(model, head, hidden, ids[:, 1:])[:, -1:]
        hidden, ids = torch.cat([hidden, state], 1), torch.cat([ids, model.lm_head(state).argmax(-1)], 1)
    return ids[0, len(text) :].tolist()
