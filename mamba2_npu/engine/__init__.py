"""Asynchronous generation for many requests at once."""

from .engine import Engine
from .request import Request
from .status import Status

__all__ = ["Engine", "Request", "Status"]
