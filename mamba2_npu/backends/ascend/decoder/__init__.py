"""The decoder's ops on the device. Each module has `OFFERS`: for each op, by its name, the ways to run it, best first.

A name that is no op's is a part of one, which its module asks for with `Offer.serves`.
"""

import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from ..offers import Offer

OFFERS: dict[str, list[Offer]] = {
    kernel: offers
    for module in pkgutil.iter_modules(__path__)
    for kernel, offers in getattr(import_module(f".{module.name}", __name__), "OFFERS", {}).items()
}


def offered(kernel: str, args: Sequence[Any]) -> Callable[..., Any] | None:
    return next((offer.run for offer in OFFERS.get(kernel, ()) if offer.serves(*args)), None)
