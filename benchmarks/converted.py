"""A converted mixer of each family against `Mamba2Block`, at the size of one mamba2-130m layer.

python -m benchmarks.converted --device cpu
"""

import argparse
import copy
import statistics
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

from mamba2_npu import Mamba2Block, convert
from mamba2_npu.hf.hybrids import mamba2_mixers

from .harness import seconds

WIDTH = 768
DECODING_LAYERS, DECODED_TOKENS = 8, 2  # more weights than a CPU's cache holds, as in a real model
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


def converted_mixer(family: str, block: Mamba2Block) -> tuple[nn.Module, transformers.PreTrainedConfig]:
    """The family's mixer, with the block's weights."""
    config = transformers.AutoConfig.for_model(family, **_SHARED | CONFIGS[family])
    (mixer,) = mamba2_mixers(convert(transformers.AutoModel.from_config(config))).values()
    mixer.load_state_dict(block.state_dict())
    return mixer.to(block.D.device), config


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


def paired_ratio(work: Work, baseline: Work, rounds: int, device: str) -> float:
    """The median ratio of neighbouring turns, which a drifting machine disturbs less than the ratio of two medians."""
    ratios = [seconds(work, device) / seconds(baseline, device) for _ in range(rounds + 1)]
    return statistics.median(ratios[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=7)
    jobs = {job.__name__: job for job in (forward, forward_and_backward, decode)}
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    args = parser.parse_args()

    block, x = Mamba2Block(WIDTH, device=args.device), torch.randn(1, args.length, WIDTH, device=args.device)
    mixers = {family: converted_mixer(family, block) for family in CONFIGS}
    for job in args.jobs:
        baseline, rounds = jobs[job](block, None, x), args.rounds * (5 if job == "decode" else 1)
        ratios = {
            name: paired_ratio(jobs[job](*mixer, x), baseline, rounds, args.device) for name, mixer in mixers.items()
        }
        print(
            f"{job}, times Mamba2Block's:",
            ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
