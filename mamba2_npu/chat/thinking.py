"""Switches a chat template's reasoning off, unless its caller asks for it with `enable_thinking`."""

# One of these goes before the template. Nemotron Nano 2's reads no variable, only a switch in the messages.
_BY_VARIABLE = "{% set enable_thinking = enable_thinking | default(false) %}\n"
_BY_MESSAGE = (
    "{% if not enable_thinking %}{% set has_system = messages[0].role == 'system' %}"
    "{% set messages = [dict(role='system', content=(messages[0].content ~ ' ' if has_system else '') ~ '/no_think')]"
    " + (messages[1:] if has_system else messages) %}{% endif %}\n"
)


def with_thinking(source: str, thinking: bool) -> str:
    """The template as its authors wrote it, or with thinking off by default if it has a switch for that."""
    source = source.replace(_BY_VARIABLE, "").replace(_BY_MESSAGE, "")
    if thinking:
        return source
    if "/no_think" in source:
        return _BY_MESSAGE + source
    return _BY_VARIABLE + source if "enable_thinking" in source else source
