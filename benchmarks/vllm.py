"""Our kernels against vLLM's own for the CPU, behind vLLM's mixer, at the sizes of Nemotron 3 Nano.

Both get the same layer, state pages and metadata, and run the convolution and the scan. `make bench-vllm` runs it.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import torch

from tests.vllm.offline import stay_offline

from .harness import alternate
from .table import HEADER, Row

SIZES = {"heads": 64, "headdim": 64, "groups": 8, "d_state": 128}
# For each piece of work: its sequences, the tokens of each, and the calls in one turn.
WORK = {
    "prefill of 512": (1, 512, 1),
    "prefill of 8 x 64": (8, 64, 1),
    "decode of 1 sequence": (1, 1, 100),
    "decode of 32 sequences": (32, 1, 5),
}


def _repeat(work: Callable[[], object], calls: int) -> None:
    for _ in range(calls):
        work()


def rows(dtype: str, state_dtype: str, rounds: int) -> Iterator[Row]:
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.ops.ssu_dispatch import initialize_mamba_ssu_backend

    from tests.vllm import rig

    config = rig.engine_config(rig.mamba2_config(**SIZES), dtype=dtype, mamba_ssm_cache_dtype=state_dtype)
    with rig.one_rank(config):
        mixer = rig.new_mixer(config, **SIZES)
        batches = rig.Batches(config, mixer, "cpu")
        groups = [SimpleNamespace(kv_cache_specs={rig.NAME: batches.spec})]
        initialize_mamba_ssu_backend(config.mamba_config, SimpleNamespace(kv_cache_groups=groups))
        pages = torch.zeros(33, 1, 1, batches.spec.page_size_bytes, dtype=torch.int8)
        mixer.bind_kv_cache(pages)
        contenders = {"ours": mixer.conv_ssm_forward, "vLLM": partial(MambaMixer2.conv_ssm_forward, mixer)}
        assert type(mixer) is not MambaMixer2, "the plugin is not installed"

        for work, (count, length, calls) in WORK.items():
            past = 0 if length > 1 else 512
            sequences = [rig.Row([slot], length, past, is_prompt=length > 1) for slot in range(1, count + 1)]
            projected = mixer.in_proj.weight.new_empty(count * length, len(mixer.in_proj.weight)).normal_()
            outputs = {name: projected.new_empty(len(projected), mixer.intermediate_size) for name in contenders}
            steps = {name: partial(forward, projected, outputs[name]) for name, forward in contenders.items()}
            with batches.running(batches.build(sequences)):
                before = pages.clone()
                for step in steps.values():
                    pages.copy_(before)
                    step()
                scale = outputs["vLLM"].abs().max().item()
                torch.testing.assert_close(outputs["ours"], outputs["vLLM"], rtol=0, atol=0.03 * scale)
                seconds = alternate({name: partial(_repeat, step, calls) for name, step in steps.items()}, rounds)
            ours, theirs = (f"{name} {seconds[name] / calls * 1e3:.2f} ms" for name in contenders)
            title = f"{work}, {dtype}, state in {state_dtype}"
            yield Row(title, ours, theirs, seconds["vLLM"] / seconds["ours"], "x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        stay_offline(folder)
        torch.manual_seed(0)
        torch.set_num_threads(args.threads)
        for dtypes in (("bfloat16", "float32"), ("bfloat16", "bfloat16"), ("float32", "float32")):
            lines += rows(*dtypes, args.rounds)
    print(f"One mixer of Nemotron 3 Nano, {torch.get_num_threads()} threads", HEADER, *lines, sep="\n")


if __name__ == "__main__":
    main()
