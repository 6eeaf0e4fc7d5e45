"""The settings of a call of transformers' `generate`, before it has merged them."""

from collections.abc import Mapping

from transformers import GenerationConfig

from ..decoder.reader import Checked


def generate_option(kwargs: Mapping[str, object], configs: tuple[GenerationConfig | None, ...], name: str) -> Checked:
    """The keyword if it was given, even as None, and else the first value that one of the configs has."""
    stored = (getattr(config, name, None) for config in configs)
    return kwargs[name] if name in kwargs else next((value for value in stored if value is not None), None)
