"""One of vLLM's mixers outside an engine, with state pages and with batches that vLLM's own builder describes."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
import transformers
from vllm import EngineArgs, ModelRegistry
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

NAME = "layers.0.mixer"
UNWRITTEN, PAGE_PADDING = -1, 64  # bytes of -1 are a NaN in every dtype


class Row(NamedTuple):
    """A sequence in one step. slots: one, and one more for each draft. past: its tokens in earlier steps."""

    slots: list[int]
    tokens: int
    past: int = 0
    is_prompt: bool = False
    accepted: int = 1


def import_model(architecture):
    """vLLM would otherwise start a process to look at its class."""
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def engine_config(model_config, drafts=0, **options):
    """What `vllm serve` would make of a model with this config."""
    load_general_plugins()
    import_model(model_config.architectures[0])
    with tempfile.TemporaryDirectory() as folder:
        model_config.save_pretrained(folder)
        defaults = dict(skip_tokenizer_init=True, enable_prefix_caching=False, max_model_len=1024, max_num_seqs=32)
        config = EngineArgs(folder, **defaults | options).create_engine_config()
    if drafts:  # afterwards, since the model runner that needs no Triton refuses them
        targets = dict(target_model_config=config.model_config, target_parallel_config=config.parallel_config)
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=drafts, **targets)
    return config


def mamba2_config(heads, headdim, groups, d_state):
    sizes = dict(num_heads=heads, head_dim=headdim, n_groups=groups, state_size=d_state, chunk_size=128)
    return transformers.Mamba2Config(architectures=["Mamba2ForCausalLM"], hidden_size=heads * headdim // 2, **sizes)


def hybrid_config(heads, headdim, groups, d_state):
    sizes = dict(mamba_num_heads=heads, mamba_head_dim=headdim, n_groups=groups, ssm_state_size=d_state, chunk_size=128)
    return transformers.NemotronHConfig(architectures=["NemotronHForCausalLM"], hybrid_override_pattern="M*", **sizes)


@contextmanager
def one_rank(config):
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
        try:
            initialize_model_parallel(1, 1)
            yield
        finally:
            cleanup_dist_env_and_memory()


def new_mixer(config, heads, headdim, groups, d_state, **options):
    """With random weights, on the CPU. Its states fade slowly."""
    sizes = dict(ssm_state_size=d_state, n_groups=groups, num_heads=heads, head_dim=headdim, conv_kernel_size=4)
    configs = dict(model_config=config.model_config, cache_config=config.cache_config)
    with set_default_torch_dtype(config.model_config.dtype):
        mixer = MambaMixer2(
            16,
            intermediate_size=heads * headdim,
            use_conv_bias=True,
            use_bias=False,
            prefix=NAME,
            **sizes,
            **configs,
            **options,
        )
    mixer.requires_grad_(False)
    for parameter in mixer.parameters():
        parameter.normal_(0, 0.4)
    mixer.A.uniform_(-0.3, -0.01)
    return mixer


def bind_pages(mixer, spec, slots, device):
    """Gives the mixer its states, as the platform's model runner does. Returns their pages, as bytes."""
    spec = replace(spec, page_size_padded=spec.page_size_bytes + PAGE_PADDING)
    pages = torch.full((slots, spec.page_size_bytes), UNWRITTEN, dtype=torch.int8).to(device)
    if device == "npu":
        from vllm_ascend.worker.v2.attn_utils import _reshape_mamba_kv_cache

        mixer.kv_cache = _reshape_mamba_kv_cache(pages.flatten(), spec)
    else:
        mixer.bind_kv_cache(pages[:, None, None, :-PAGE_PADDING])
    return pages


class Batches:
    """Makes each step's metadata. As in an engine, the bounds stay at one address, where a graph finds them."""

    def __init__(self, config, mixer, device):
        self.config, self.device = config, torch.device(device)
        self.spec = mixer.get_kv_cache_spec(config)
        self.builder = mixer.get_attn_backend().get_builder_cls()(self.spec, [NAME], config, self.device)
        self.bounds = torch.zeros(config.scheduler_config.max_num_seqs + 1, dtype=torch.int32).to(device)

    def build(self, rows, tokens=None):
        """tokens: with a graph's padding."""

        def integers(values):
            return torch.tensor(list(values), dtype=torch.int32)

        bounds, lengths = integers(accumulate([0, *(row.tokens for row in rows)])), [r.past + r.tokens for r in rows]
        common = CommonAttentionMetadata(
            query_start_loc=self.bounds[: len(bounds)].copy_(bounds),
            query_start_loc_cpu=bounds,
            seq_lens=integers(lengths).to(self.device),
            seq_lens_cpu_upper_bound=integers(lengths),
            num_reqs=len(rows),
            num_actual_tokens=tokens or int(bounds[-1]),
            max_query_len=max(row.tokens for row in rows),
            max_seq_len=max(lengths),
            block_table_tensor=integers(row.slots for row in rows).to(self.device),
            slot_mapping=torch.empty(0),
            is_prefilling=torch.tensor([row.is_prompt for row in rows]),
        )
        accepted = integers(row.accepted for row in rows).to(self.device) if self.config.speculative_config else None
        return self.builder.build(0, common, num_accepted_tokens=accepted)

    def running(self, metadata):
        layers = self.config.compilation_config.static_forward_context
        return override_forward_context(ForwardContext(layers, {NAME: metadata}, {}))
