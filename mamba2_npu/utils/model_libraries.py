"""The releases of other libraries that the models need. The package installs beside older ones, for vLLM's sake."""

from importlib.metadata import version

from packaging.version import Version

FLOORS = {"transformers": "5.25", "huggingface-hub": "2.4", "tokenizers": "0.23.3"}


def require_model_libraries() -> None:
    for name, floor in FLOORS.items():
        installed = version(name)
        if Version(installed).release < Version(floor).release:
            requirements = " ".join(f"'{each}>={least}'" for each, least in FLOORS.items())
            raise ImportError(
                f"mamba2_npu's models need {name} {floor} or later, and {installed} is installed. Run pip install "
                f"{requirements}; if vllm-ascend pins the old release, use a second environment. The block, the ops "
                "and the vLLM plugin work with either."
            )
