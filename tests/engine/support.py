"""A tiny model, the tokens it gives a lone prompt, and ways to watch and hold the engine's worker."""

import random
import threading

import torch

from mamba2_npu.engine.runner import Runner
from mamba2_npu.hf.loading import new_model
from tests.hf.tiny import tiny_hybrid

VOCABULARY = 64
WAIT = 60  # seconds; reached only when a test fails
_SIZES = {"hidden_size": 16, "head_dim": 8, "state_size": 8, "num_hidden_layers": 2, "vocab_size": VOCABULARY}


def tiny_model(dtype=torch.float64, **overrides):
    """In fp64 rounding cannot change a token. Its slow decay makes each token depend on the whole prompt."""
    torch.manual_seed(0)
    no_stops = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": None}
    model = new_model(_SIZES | no_stops | {"tie_word_embeddings": False} | overrides)
    with torch.no_grad():
        for layer in model.backbone.layers:
            layer.mixer.A_log.fill_(-4)
            layer.mixer.dt_bias.fill_(-1)
            layer.mixer.in_proj.weight.normal_(std=0.4)
            layer.mixer.out_proj.weight.normal_(std=0.3)
        model.backbone.embeddings.weight.normal_()
        model.lm_head.weight.normal_(std=0.3)
    return model.to(dtype).eval()


_LONG = {"max_position_embeddings": 512}
_EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8}
# Grouped queries, scaled logits, rotary and no positions, experts, and attention that several layers share.
HYBRIDS = {
    "bamba": {"num_key_value_heads": 1, "num_hidden_layers": 4, "attn_layer_indices": [1, 2]},
    "falcon_h1": {"num_key_value_heads": 1, "lm_head_multiplier": 0.7, "key_multiplier": 0.8},
    "falcon_h1-norm-first": {},
    "granite": {"num_local_experts": 4, "logits_scaling": 1.5, "attention_multiplier": 0.3, "embedding_multiplier": 2},
    "granite-dense": {"num_local_experts": 0, "position_embedding_type": "rope", "num_key_value_heads": 1},
    "nemotron_h": {"hybrid_override_pattern": "M*-ME*", "num_key_value_heads": 1} | _EXPERTS,
    "zamba2": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid", "hybrid", "hybrid"],
        "num_mem_blocks": 2,
        "use_shared_attention_adapter": True,
    },
}


def hybrid(family, **changes):
    torch.manual_seed(1)  # with 0, two of Granite's experts tie for one token, and rounding picks between them
    model = tiny_hybrid(family.removesuffix("-dense"), **_LONG | HYBRIDS[family] | changes)
    if family == "zamba2":  # its layers are twice as wide, and at full scale would magnify rounding a thousand times
        for name, parameter in model.named_parameters():
            parameter.data *= 0.5 if "shared_transformer" in name else 1
    return model


def stock_tokens(model, token_ids, count):
    ids = torch.tensor([token_ids])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)[0, len(token_ids) :].tolist()


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@torch.no_grad()
def alone(model, token_ids, count):
    """Greedy tokens from the whole sequence each time, with no state carried."""
    tokens = list(token_ids)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits.argmax()))
    return tokens[len(token_ids) :]


def record_steps(monkeypatch):
    """A list that gains, for each step, how many tokens it decodes and the lengths of its prompts' chunks."""
    steps, step = [], Runner.step

    def recorded(runner, chunks, decodes, *samplers):
        steps.append((decodes, [len(chunk.token_ids) for chunk in chunks[decodes:]]))
        return step(runner, chunks, decodes, *samplers)

    monkeypatch.setattr(Runner, "step", recorded)
    return steps


def submit_together(engine, prompts, **options):
    engine.pause()
    requests = [engine.submit(token_ids, **options) for token_ids in prompts]
    engine.resume()
    return requests


class Gate:
    """An `on_token` callback that holds the worker inside its `at`-th call until it is opened."""

    def __init__(self, at=1):
        self._remaining = at
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self, token):
        self._remaining -= 1
        if self._remaining == 0:
            self._reached.set()
            assert self._opened.wait(WAIT)

    def wait(self):
        assert self._reached.wait(WAIT)

    def open(self):
        self._opened.set()
