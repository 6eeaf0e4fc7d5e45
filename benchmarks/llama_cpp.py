"""llama.cpp as an optional peer, with our model's weights. Its programs must be on PATH.

    python -m benchmarks.llama_cpp runs/demo

checks that it continues some prompts with the same greedy tokens as we do, on a byte-level model such as the demo's.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mamba2_npu import Mamba2ForCausalLM
from mamba2_npu.hf.loading import load_tokenizer

PROMPTS = ("The for statement", "class ", "When an exception is raised", "A dictionary", "x = 1\n")


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None


def _tensors(model: Mamba2ForCausalLM) -> dict[str, torch.Tensor]:
    backbone = model.backbone
    tensors = {"token_embd.weight": backbone.embeddings.weight, "output_norm.weight": backbone.norm_f.weight}
    if model.lm_head.weight is not backbone.embeddings.weight:
        tensors["output.weight"] = model.lm_head.weight
    for index, layer in enumerate(backbone.layers):
        mixer = layer.mixer
        own = {
            "attn_norm.weight": layer.norm.weight,
            "ssm_in.weight": mixer.in_proj.weight,
            "ssm_conv1d.weight": mixer.conv1d.weight[:, 0],
            "ssm_conv1d.bias": mixer.conv1d.bias,
            "ssm_dt.bias": mixer.dt_bias,
            "ssm_a": -mixer.A_log.exp()[:, None],
            "ssm_d": mixer.D[:, None],
            "ssm_norm.weight": mixer.norm.weight.view(mixer.ngroups, -1),
            "ssm_out.weight": mixer.out_proj.weight,
        }
        tensors |= {f"blk.{index}.{name}": value for name, value in own.items()}
    return tensors


def write_gguf(model: Mamba2ForCausalLM, path: Path, vocabulary: list[bytes] | None = None) -> Path:
    """The model in fp32. Without a vocabulary the file serves only llama.cpp's benchmarks."""
    config = model.config
    file = gguf.GGUFWriter(path, "mamba2")
    file.add_context_length(1 << 12)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(0)
    file.add_head_count(config.num_heads)
    file.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    file.add_ssm_conv_kernel(config.conv_kernel)
    file.add_ssm_inner_size(config.num_heads * config.head_dim)
    file.add_ssm_state_size(config.state_size)
    file.add_ssm_time_step_rank(config.num_heads)  # where Mamba2 files keep the number of heads
    file.add_ssm_group_count(config.n_groups)
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none" if vocabulary is None else "rwkv")  # RWKV's tokenizer matches plain bytes
    if vocabulary is not None:
        file.add_token_list(["".join(f"\\x{byte:02x}" for byte in token) for token in vocabulary])
    for name, value in _tensors(model).items():
        file.add_tensor(name, value.detach().float().cpu().contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def _output(*command: object) -> bytes:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


def quantized(path: Path) -> Path:
    _output("llama-quantize", path, path.with_suffix(".q8.gguf"), "Q8_0")
    return path.with_suffix(".q8.gguf")


def seconds(path: Path, prompt: int = 0, generated: int = 0) -> float:
    """By llama.cpp's own clock, after its own warm-up."""
    options = ("-t", torch.get_num_threads(), "-p", prompt, "-n", generated, "-r", 1, "-o", "jsonl")
    return json.loads(_output("llama-bench", "-m", path, *options))["avg_ns"] / 1e9


def batched_decode_seconds(path: Path, sequences: int, generated: int) -> float:
    threads = torch.get_num_threads()
    options = (
        "-t",
        threads,
        "-tb",
        threads,
        "-npp",
        8,
        "-ntg",
        generated,
        "-npl",
        sequences,
        "--output-format",
        "jsonl",
    )
    return json.loads(_output("llama-batched-bench", "-m", path, *options))["t_tg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder of a byte-level model")
    parser.add_argument("--new-tokens", type=int, default=200)
    args = parser.parse_args()

    model, tokenizer = Mamba2ForCausalLM.from_pretrained(args.model), load_tokenizer(args.model)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    vocabulary = [bytes(byte_of[character] for character in token) for token in tokens]
    vocabulary += [f"<unused {index}>".encode() for index in range(len(vocabulary), model.config.vocab_size)]
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(model, Path(folder, "model.gguf"), vocabulary)
        for prompt in PROMPTS:
            ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
            ids = model.generate(ids, max_new_tokens=args.new_tokens, do_sample=False)[0]
            ours = b"".join(vocabulary[index] for index in ids if index != tokenizer.eos_token_id)
            theirs = _output("llama-simple", "-m", path, "-n", args.new_tokens, prompt)
            if not theirs.startswith(ours):
                raise SystemExit(f"The continuations differ.\nours: {ours!r}\nllama.cpp's: {theirs!r}")
            print(f"{prompt!r}: the same {len(ids)} tokens")


if __name__ == "__main__":
    main()
