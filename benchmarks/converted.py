"""A converted mixer of each family against `Mamba2Block`, at the size of one mamba2-130m layer.

python -m benchmarks.converted --device cpu
"""

import argparse
import copy
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

from mamba2_npu import Mamba2Block, convert
from mamba2_npu.hf.hybrids import mamba2_mixers

from .harness import alternate

WIDTH = 768
DECODING_LAYERS, DECODED_TOKENS = 8, 8  # more weights than a CPU's cache holds, as in a real model
_SHARED = {
    "hidden_size": WIDTH,
    "vocab_size": 8,
    "pad_token_id": 0,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
}
_MIXER = {"num_hidden_layers": 1, "mamba_n_heads": 24, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
CONFIGS = {
    "mamba2": {"num_hidden_layers": 1, "num_heads": 24, "n_groups": 1},
    "bamba": _MIXER | {"intermediate_size": 8},
    "granitemoehybrid": _MIXER | {"layer_types": ["mamba"], "num_local_experts": 0, "shared_intermediate_size": 8},
    "nemotron_h": {"hybrid_override_pattern": "M", "mamba_num_heads": 24, "mamba_head_dim": 64, "n_groups": 1},
    "falcon_h1": _MIXER | {"mamba_d_ssm": 1536, "intermediate_size": 8, "mamba_rms_norm": True},
    "zamba2": {"num_hidden_layers": 1, "layers_block_type": ["mamba"], "n_mamba_heads": 24, "mamba_d_state": 128},
}
Work = Callable[[], object]


def converted_mixer(family: str) -> tuple[nn.Module, transformers.PreTrainedConfig]:
    config = transformers.AutoConfig.for_model(family, **_SHARED | CONFIGS[family])
    (mixer,) = mamba2_mixers(convert(transformers.AutoModel.from_config(config))).values()
    return mixer, config


def forward(layer: nn.Module, config: transformers.PreTrainedConfig | None, x: Tensor) -> Work:
    """Reading a prompt, and keeping the state."""
    if config is None:
        return torch.no_grad()(lambda: layer(x, state=layer.init_state(1)))
    return torch.no_grad()(lambda: layer(x, cache=transformers.DynamicCache(config=config)))


def forward_and_backward(layer: nn.Module, config: transformers.PreTrainedConfig | None, x: Tensor) -> Work:
    inputs = x.clone().requires_grad_()
    return lambda: torch.autograd.grad(layer(inputs), [inputs, *layer.parameters()], x)


@torch.no_grad()
def decode(layer: nn.Module, config: transformers.PreTrainedConfig | None, x: Tensor) -> Work:
    layers, token, row = [copy.deepcopy(layer) for _ in range(DECODING_LAYERS)], x[:, :1], x[:, 0]
    memories = [layer.init_state(1) if config is None else transformers.DynamicCache(config=config) for _ in layers]

    @torch.no_grad()
    def work() -> None:
        for each, memory in [*zip(layers, memories, strict=True)] * DECODED_TOKENS:
            each.step(row, memory) if config is None else each(token, cache=memory)

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=9)
    jobs = {job.__name__: job for job in (forward, forward_and_backward, decode)}
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    args = parser.parse_args()

    layers = {"Mamba2Block": (Mamba2Block(WIDTH), None)} | {family: converted_mixer(family) for family in CONFIGS}
    x = torch.randn(1, args.length, WIDTH, device=args.device)
    for job in args.jobs:
        contenders = {name: jobs[job](layer.to(args.device), config, x) for name, (layer, config) in layers.items()}
        seconds = alternate(contenders, args.rounds, args.device)
        block = seconds.pop("Mamba2Block")
        ratios = ", ".join(f"{name} {value / block:.2f}" for name, value in seconds.items())
        print(f"{job}: Mamba2Block {block * 1e3:.0f} ms; times that: {ratios}", flush=True)


if __name__ == "__main__":
    main()
