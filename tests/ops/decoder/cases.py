"""Every check of the decoder's ops, by name. Each back end and each build of the CPU kernels runs them."""

from functools import partial

from tests.ops.decoder import attention, experts, rows, training, varlen
from tests.ops.decoder.tensors import FORMATS


def _in_all_formats(check, case, target):
    for dtype, layout in FORMATS:
        check(target, dtype, layout, **case)


def _named(check, cases):
    op = check.__name__.removeprefix("check_")
    return {f"{op}-{name}": partial(_in_all_formats, check, case) for name, case in cases.items()}


FLOAT = {
    **_named(attention.check_attention, attention.ATTENTION),
    **_named(attention.check_rope, attention.ROPE),
    **_named(varlen.check_step, varlen.STEPS),
    **_named(varlen.check_drafts, varlen.DRAFTS),
    **_named(experts.check_route, experts.ROUTERS),
    **_named(experts.check_experts, experts.EXPERTS),
    **_named(rows.check_activation, rows.SIZES),
    **_named(training.check_activation_gradients, rows.SIZES),
    **_named(training.check_causal_attention, training.CAUSAL_ATTENTION),
    **_named(rows.check_add_rms_norm, rows.SIZES),
    **_named(rows.check_lora, rows.SIZES),
    **_named(rows.check_scaled_add, rows.SIZES),
    **_named(rows.check_columns, rows.SIZES),
    **_named(rows.check_embedding, rows.SIZES),
}
QUANTIZED = _named(experts.check_experts, experts.QUANTIZED_EXPERTS)
