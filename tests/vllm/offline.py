"""The settings that keep vLLM on this machine. They must be made before it is imported."""

import os


def stay_offline(folder):
    """folder: for the files that vLLM keeps."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1",  # without it, vLLM finds its address by opening a socket towards a public one
        GLOO_SOCKET_IFNAME="lo",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        HOME=folder,  # vllm-ascend writes logs and settings there
        VLLM_CACHE_ROOT=folder,
        VLLM_CONFIG_ROOT=folder,
    )
