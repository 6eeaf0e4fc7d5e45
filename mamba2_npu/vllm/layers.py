"""vLLM's Mamba2 mixer and gated norm on our ops. The projections, their loading and their sharding stay vLLM's."""

from typing import Any

import vllm
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from .. import backends, ops
from . import settings
from .mixing import Layer
from .support import unsupported_model, unsupported_setting, unsupported_speculation

_logger = init_logger("vllm.mamba2_npu")  # vLLM shows only the loggers below its own


def _kernels(device_type: str) -> str:
    chosen, native = backends.checked_name(None), backends.NATIVE_FOR_DEVICE[device_type]
    reason = "MAMBA2_NPU_BACKEND is portable" if chosen == "portable" else backends.load(native).unavailable()
    return f"its {native} kernels" if reason is None else f"plain torch, which is slow: {reason}"


@MambaMixer2.register_oot
class Mixer(MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        config, device_type = get_current_vllm_config(), current_platform.device_type
        if (reason := unsupported_model(config, device_type)) is not None:
            raise ValueError(f"mamba2_npu: {reason}")
        super().__init__(*args, **kwargs)
        self.channels_first = is_conv_state_dim_first()
        reason = unsupported_setting(config, device_type, self.activation, self.channels_first)
        if (reason := reason or unsupported_speculation(config, vllm.__version__)) is not None:
            raise ValueError(f"mamba2_npu does not support {reason}")
        self.dt_limit = settings.dt_limit(config.model_config.hf_text_config)
        _logger.info_once("mamba2_npu runs the Mamba2 mixer and its gated norm on %s", _kernels(device_type))

    def get_cache_checkpoint_alignment(self) -> None:
        """We keep no state from inside a prompt, so the scheduler ends a step wherever the prefix cache wants one."""

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        batch = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if batch is None:  # the run that measures memory, before there are any states
            output.zero_()
            return
        conv_state, ssm_state = self.kv_cache
        conv_state = conv_state.mT if self.channels_first else conv_state
        weights = self.conv_weights, self.conv1d.bias, self.A, self.D, self.dt_bias
        Layer(conv_state, ssm_state, *weights, self.dt_limit).mix(projected_states, batch, output)


@Mixer2RMSNormGated.register_oot
class GatedNorm(Mixer2RMSNormGated):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_shared = self.use_rms_norm and self.n_groups % self.tp_size != 0
        self.norm_before_gate = settings.norm_before_gate(get_current_vllm_config().model_config.hf_text_config)
        if self.is_shared and self.norm_before_gate:
            raise ValueError(
                "mamba2_npu does not support mamba_norm_before_gate on devices that share a group; "
                f"pass a --tensor-parallel-size that divides {self.n_groups}"
            )

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        if self.is_shared:  # the ranks share a group, and vLLM adds up their parts
            return self.forward_native(x, gate)
        group_size = self.group_size if self.use_rms_norm else None
        eps, is_first = self.variance_epsilon, self.norm_before_gate
        return ops.gated_norm(
            x, gate.to(x.dtype), self.weight, eps=eps, group_size=group_size, norm_before_gate=is_first
        )
