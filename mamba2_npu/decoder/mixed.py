"""Several adapters on one model, of which each token of a batch chooses one by its id. The id 0 chooses none."""

from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..backends.precision import state_dtype
from ..ops.pointwise import concat, scaled_add
from .adapters import dora_gains
from .projections import Embedding, Project


@dataclass
class Factors:
    """The adapters' low-rank factors of one weight, side by side. Those of E experts have that axis first.

    down: [rank, I]. up: [rank, O]. owners: int32 [rank], the id of each rank's adapter.
    """

    down: Tensor
    up: Tensor
    owners: Tensor

    @classmethod
    def joined(cls, earlier: "Factors | None", adapter: int, down: Tensor, up: Tensor) -> "Factors":
        owners = torch.full((up.shape[-2],), adapter, dtype=torch.int32).to(up.device)
        if earlier is None:
            return cls(down, up, owners)
        down, up = (
            torch.cat([old, new.to(old.dtype)], dim=-2) for old, new in ((earlier.down, down), (earlier.up, up))
        )
        return cls(down, up, torch.cat([earlier.owners, owners]))


@dataclass
class Updates:
    """What the adapters do to one weight. The dicts are by their ids.

    biases, magnitudes: [O], of `lora_bias` and of DoRA. tokens: the ids [K] of trained rows, and those rows [K, d].
    """

    factors: Factors | None = None
    biases: dict[int, Tensor] = field(default_factory=dict)
    magnitudes: dict[int, Tensor] = field(default_factory=dict)
    tokens: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass
class MixedAdapters:
    """ids: by the adapters' names, from 1. updates: by the weights' names in the model."""

    ids: dict[str, int] = field(default_factory=dict)
    updates: dict[str, Updates] = field(default_factory=dict)


@dataclass
class MixedLora:
    """base(x) * gains[id] + biases[id] + each token's own factors on x, or on `first` of it if that is given."""

    base: Project
    factors: Factors
    backend: str
    first: Project | None = None
    gains: Tensor | None = None
    biases: Project | None = None

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        assert adapter_ids is not None
        factors, y = self.factors, self.base(x, adapter_ids)
        x = x if self.first is None else self.first(x, None)
        options = {"adapter_ids": adapter_ids, "owners": factors.owners, "gains": self.gains}
        y = ops.lora(x, factors.down, factors.up, y, **options, backend=self.backend)
        return y if self.biases is None else scaled_add(y, other=self.biases(adapter_ids, None), backend=self.backend)


def _identity(factors: Factors) -> Tensor:
    return torch.eye(len(factors.owners), dtype=factors.up.dtype).to(factors.up.device)


def mixed_projection(module: nn.Module, base: Project, updates: Updates, adapters: int, backend: str) -> MixedLora:
    """A projection or the embeddings, as they are now, with the updates of that many adapters."""
    weight, factors, is_lookup = cast(Tensor, module.weight), updates.factors, isinstance(module, nn.Embedding)
    for adapter, (ids, rows) in updates.tokens.items():  # K new rows are an update of rank K
        change = rows.to(state_dtype(weight)) - F.embedding(ids, weight)
        chosen = F.one_hot(ids.cpu(), len(weight)).to(change)
        factors = Factors.joined(factors, adapter, *((chosen, change) if is_lookup else (change, chosen)))
    assert factors is not None
    if is_lookup:
        lookup = Embedding(factors.down.T.contiguous(), backend)
        return MixedLora(base, Factors(_identity(factors), factors.up, factors.owners), backend, first=lookup)
    layer = MixedLora(base, factors, backend)
    if updates.biases or updates.magnitudes:
        gains, biases = (factors.up.new_full((adapters + 1, len(weight)), value) for value in (1, 0))
        for adapter, bias in updates.biases.items():
            biases[adapter] = bias
        for adapter, magnitudes in updates.magnitudes.items():
            own = factors.owners == adapter
            gains[adapter] = dora_gains(weight, factors.down[own], factors.up[own], magnitudes)
        if (own_bias := cast(Tensor | None, module.bias)) is not None:
            biases += (1 - gains) * own_bias  # DoRA leaves the base's own bias as it is
        layer.factors = Factors(factors.down, factors.up * gains[factors.owners.long()], factors.owners)
        layer.gains = gains if updates.magnitudes else None
        layer.biases = Embedding(biases, backend) if biases.any() else None
    return layer


class WithThinProducts:
    """x [T, d] -> [T, d + rank]: x, and its product with its own adapter's `down`, with zeros for the other ranks.

    A router's weight with `up` beside it then gives each token's adapted logits.
    """

    def __init__(self, factors: Factors, dtype: torch.dtype, backend: str) -> None:
        self._factors, self._backend = Factors(factors.down, _identity(factors), factors.owners), backend
        self._zeros = factors.up.new_zeros(len(factors.owners), dtype=dtype)

    def __call__(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        factors, zeros, backend = self._factors, self._zeros.expand(len(x), -1), self._backend
        thin = ops.lora(
            x, factors.down, factors.up, zeros, adapter_ids=adapter_ids, owners=factors.owners, backend=backend
        )
        return concat(x, thin, backend=backend)
