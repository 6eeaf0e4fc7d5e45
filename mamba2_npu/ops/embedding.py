"""Rows of a float weight, or of one in the layout of `backends.packing`, by their numbers."""

from .library import define_inference_kernel

# ids: int32 [T], below `outputs`. The rows of new_ids, int32 [K], come from new_rows [K, I]. Returns [T, I].
embedding = define_inference_kernel(
    "embedding",
    "Tensor ids, Tensor weight, Tensor? scales, int encoding, int outputs, Tensor? new_ids, Tensor? new_rows, "
    "ScalarType dtype",
    "Tensor",
)
