from .extension import kernel

linear_fwd = kernel("linear_fwd")
linear_bwd = kernel("linear_bwd")
