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
        layer = Layer(conv_state, ssm_state, self.conv_weights, self.conv1d.bias, self.A, self.D, self.dt_bias)
        layer.mix(projected_states, batch, output)


@Mixer2RMSNormGated.register_oot
class GatedNorm(Mixer2RMSNormGated):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        if self.use_rms_norm and self.n_groups % self.tp_size:  # the ranks share a group, and vLLM adds up their parts
            return self.forward_native(x, gate)
        group_size = self.group_size if self.use_rms_norm else None
        return ops.gated_norm(x, gate.to(x.dtype), self.weight, eps=self.variance_epsilon, group_size=group_size)
