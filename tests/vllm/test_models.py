"""vLLM's engine with the plugin gives transformers' logprobs. `run` starts this alone, and as two ranks."""

import itertools
import os
from contextlib import contextmanager

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from tests.vllm import rig
from tests.vllm.models import FAMILIES, VOCAB, expected_logprobs, small_model

NEW_TOKENS = 6
RANKS = int(os.environ.get("WORLD_SIZE", 1))
SHARED = torch.randint(3, VOCAB, (300,), generator=torch.Generator().manual_seed(0)).tolist()
# With 160 tokens a step, prompts are cut, and share their steps with decoded tokens. The last continues a cached one.
WAVES = [[SHARED[:1], SHARED[3:8], SHARED[7:77], SHARED, SHARED[50:52]], [[*SHARED, 9, 8, 7]]]
_meetings = itertools.count()


def join_ranks():
    """They meet in a file, since torch's own store would listen on every interface."""
    store = f"file://{os.environ['RANKS_MEET_AT']}-{next(_meetings)}"
    torch.distributed.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=RANKS)


def layer_modules(model):
    mixers = [each for each in model.modules() if hasattr(each, "conv_ssm_forward")]
    return {(type(layer).__module__, layer.tp_size) for mixer in mixers for layer in (mixer, mixer.norm)}


@contextmanager
def engine(model, folder, **options):
    model.save_pretrained(folder)
    folders = [str(folder)]
    if RANKS > 1:
        join_ranks()
        torch.distributed.broadcast_object_list(folders)
    rig.import_model(model.config.architectures[0])
    defaults = dict(
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=160,
        max_logprobs=VOCAB,
        kv_cache_memory_bytes=64 << 20,
        kernel_config={"enable_jit_warmup": False},
        tensor_parallel_size=RANKS,
        distributed_executor_backend="uni" if RANKS == 1 else "external_launcher",
        seed=0,
    )
    try:
        llm = LLM(folders[0], **defaults | options)
        yield llm
        llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def generate(llm):
    """Each prompt, its new tokens, all their logprobs, and how much of the prompt was cached."""
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=VOCAB, ignore_eos=True, detokenize=False)
    for prompts in WAVES:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            (output,) = result.outputs
            logprobs = torch.tensor([[place[token].logprob for token in range(VOCAB)] for place in output.logprobs])
            yield prompt, list(output.token_ids), logprobs, result.num_cached_tokens


def check(model, folder, is_exact=True, **options):
    with engine(model, folder, **options) as llm:
        assert llm.apply_model(layer_modules) == [{("mamba2_npu.vllm.layers", RANKS)}]
        results = list(generate(llm))
    assert (results[-1][3] > 0) == options.get("enable_prefix_caching", True)
    actual = torch.cat([logprobs for _, _, logprobs, _ in results])
    exact = torch.cat([expected_logprobs(model, prompt, new) for prompt, new, *_ in results])
    tolerance = 1e-4
    if not is_exact:  # no worse than twice transformers' own rounding in bf16
        rounded = torch.cat([expected_logprobs(model.bfloat16(), prompt, new) for prompt, new, *_ in results])
        tolerance = 2 * (rounded - exact).abs().max().item()
    torch.testing.assert_close(actual, exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs(family, dtype, tmp_path):
    check(small_model(family), tmp_path, dtype == "float32", dtype=dtype)


def test_without_prefix_caching(tmp_path):
    check(small_model("nemotron_h"), tmp_path, enable_prefix_caching=False)


@pytest.mark.parametrize("before_gate", [False, True])
def test_falcon_with_a_norm(before_gate, tmp_path):
    check(small_model("falcon_h1", mamba_rms_norm=True, mamba_norm_before_gate=before_gate), tmp_path)


@pytest.mark.parametrize(
    ("family", "limit"), [("nemotron_h", {"time_step_limit": (0.1, 0.4)}), ("zamba2", {"time_step_min": 0.09})]
)
def test_a_limit_on_the_step_size(family, limit, tmp_path):
    check(small_model(family, **limit), tmp_path)


def test_fp16_with_states_in_fp16(tmp_path):
    check(small_model("mamba2"), tmp_path, False, dtype="float16", mamba_ssm_cache_dtype="float16")


def test_a_convolution_state_with_its_channels_first(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.layers.mamba.mamba_utils.get_conv_state_layout", lambda: "DS")
    check(small_model("mamba2"), tmp_path)
