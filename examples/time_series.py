"""Forecast a long signal with Mamba2Block in a model of your own, trained by truncated backpropagation."""

import torch
from torch import Tensor, nn

from mamba2_npu import Mamba2Block, Mamba2State


class Forecaster(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encode, self.decode = nn.Linear(1, width), nn.Linear(width, 1)
        self.block = Mamba2Block(width, d_state=16, headdim=16)

    def forward(self, values: Tensor, state: Mamba2State) -> tuple[Tensor, Mamba2State]:
        """values [B, T, 1] -> a forecast of each next value, and the state to go on from."""
        x = self.encode(values)
        y, state = self.block(x, state=state)
        return self.decode(x + y), state


def signals(count: int, length: int) -> Tensor:
    time = torch.arange(length) + 1000 * torch.rand(count, 1)
    return (torch.sin(0.7 * time) + 0.5 * torch.sin(0.13 * time))[..., None]


torch.manual_seed(0)
model, series, window = Forecaster(), signals(4, 4801), 48
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
state = model.block.init_state(len(series))
for inputs, targets in zip(series[:, :-1].split(window, 1), series[:, 1:].split(window, 1), strict=True):
    forecast, state = model(inputs, state.detach())  # the history goes on; its gradient stops here
    optimizer.zero_grad()
    nn.functional.mse_loss(forecast, targets).backward()
    optimizer.step()

with torch.no_grad():
    unseen = signals(4, 500)
    forecast, _ = model(unseen[:, :-1], model.block.init_state(len(unseen)))
error, naive = (nn.functional.mse_loss(guess, unseen[:, 1:]) for guess in (forecast, unseen[:, :-1]))
print(f"mean squared error {error:.4f}; repeating the last value gives {naive:.4f}")
assert error < naive / 4
