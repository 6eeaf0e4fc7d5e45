"""The releases of CANN, torch and torch_npu that the vendor lists as belonging together.

This imports no torch, since a mismatch is what most often makes that import fail.
"""

from packaging.version import Version

# For each CANN series, its torch_npu packages. Each goes with the torch of the same first three numbers.
TORCH_NPU_FOR_CANN = {
    "8.3": ("2.7.1", "2.8.0"),
    "8.5": ("2.7.1.post2", "2.8.0.post2", "2.9.0"),
    "9.0": ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2", "2.10.0"),
    "9.1": (
        *("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"),
        *("2.7.1.post10", "2.9.0.post8", "2.10.0.post6", "2.11.0.post2", "2.12.0.post2"),
    ),
    "9.2": ("2.7.1.post11", "2.9.0.post9", "2.10.0.post7", "2.11.0.post3", "2.12.0.post3", "2.13.0", "2.14.0"),
}


def torch_mismatch(torch: str, torch_npu: str) -> str | None:
    """What is wrong with this pair of versions, if anything."""
    wanted = Version(torch_npu).base_version
    if Version(torch).base_version == wanted:
        return None
    return f"torch_npu {torch_npu} is built for torch {wanted}, not {torch}; install the CPU build of torch=={wanted}"


def cann_mismatch(cann: str, torch_npu: str) -> str | None:
    """Likewise. A release that the table does not know is given the benefit of the doubt."""
    series, release = ".".join(cann.split(".")[:2]), Version(torch_npu).public
    listed_for = next((name for name, releases in TORCH_NPU_FOR_CANN.items() if release in releases), None)
    if listed_for in (None, series) or series not in TORCH_NPU_FOR_CANN:
        return None
    fitting = ", ".join(TORCH_NPU_FOR_CANN[series])
    return f"torch_npu {torch_npu} is listed for CANN {listed_for}, not {cann}; install one of torch_npu {fitting}"
