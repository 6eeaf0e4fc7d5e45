"""The convolution and the scan of one of vLLM's batches, in place on its state pages. Nothing is read on the host."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .. import ops
from ..backends import checked_name
from ..ops.varlen import unchecked_conv, unchecked_ssd

if TYPE_CHECKING:
    from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata

NULL_BLOCK = 0  # the slot of the rows that pad a batch


class Layer(NamedTuple):
    """One rank's part of a mixer. conv_state: [slots, K - 1 + drafts, W]. ssm_state: [slots, H, P, N]."""

    conv_state: Tensor
    ssm_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    A: Tensor
    D: Tensor
    dt_bias: Tensor
    dt_limit: tuple[float, float]

    def mix(self, projected: Tensor, batch: "Mamba2AttentionMetadata", output: Tensor) -> None:
        """projected: [T, ...], which ends with xBC and dt. output: [T, H * P].

        Decoded tokens come first, then prompts, then padding.
        """
        decodes, slots = slice(batch.num_decode_tokens), batch.state_indices_tensor_d  # [decodes, 1 + drafts]
        if batch.num_decode_tokens and batch.num_accepted_tokens is None:
            count = min(slots.shape[0], batch.num_decode_tokens)  # a graph's size pads either
            output[:count] = self._decode(projected[:count], slots[:count, 0].int())
        elif batch.num_decode_tokens:
            drafts = {"num_accepted": batch.num_accepted_tokens.int(), "max_seqlen": slots.shape[1]}
            output[decodes] = self._advance(projected[decodes], batch.query_start_loc_d, slots, **drafts)
        if batch.num_prefill_tokens:
            prompts = slice(decodes.stop, decodes.stop + batch.num_prefill_tokens)
            bounds, slots = batch.query_start_loc_p, batch.state_indices_tensor_p
            has_state = batch.has_initial_states_p.int()
            output[prompts] = self._advance(projected[prompts], bounds, slots, has_state=has_state)

    def _xBC_and_dt(self, projected: Tensor) -> tuple[Tensor, ...]:
        sizes = self.conv_state.shape[2], self.ssm_state.shape[1]
        return projected.split_with_sizes([projected.shape[1] - sum(sizes), *sizes], 1)[1:]

    def _x_B_and_C(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, width), (_, heads, headdim, d_state) = xBC.shape, self.ssm_state.shape
        x, B, C = xBC.split_with_sizes([heads * headdim, *[(width - heads * headdim) // 2] * 2], 1)
        return x.view(tokens, heads, headdim), B.view(tokens, -1, d_state), C.view(tokens, -1, d_state)

    def _advance(self, projected: Tensor, cu_seqlens: Tensor, slots: Tensor, **options: Any) -> Tensor:
        options |= {"cu_seqlens": cu_seqlens, "idle_slot": NULL_BLOCK}
        xBC, dt = self._xBC_and_dt(projected)
        first = slots if slots.dim() == 1 else slots[:, 0]  # one slot holds the inputs of all drafts
        xBC = ops.causal_conv_varlen(xBC, self.conv_state, self.conv_weight, self.conv_bias, slots=first, **options)
        x, B, C = self._x_B_and_C(xBC)
        options |= {"dt_bias": self.dt_bias, "dt_limit": self.dt_limit}
        return ops.ssd_varlen(x, self.ssm_state, dt, self.A, B, C, self.D, slots=slots, **options).flatten(1)

    def _decode(self, projected: Tensor, slots: Tensor) -> Tensor:
        """`_advance` by one token each. Its checks, which the prompts passed, would take as long as the kernels."""
        sequences = None, slots, None, None, NULL_BLOCK, 0, 1, checked_name(None)
        xBC, dt = self._xBC_and_dt(projected)
        xBC = unchecked_conv(xBC, self.conv_state, self.conv_weight, self.conv_bias, True, *sequences)
        x, B, C = self._x_B_and_C(xBC)
        y = unchecked_ssd(x, self.ssm_state, dt, self.A, B, C, self.D, self.dt_bias, *self.dt_limit, *sequences)
        return y.flatten(1)
