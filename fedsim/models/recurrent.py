"""Recurrent models for sequences. An image is read row by row."""

from typing import Literal

from pydantic import PositiveInt, validate_call
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.core.plugins import SETTINGS
from fedsim.core.spaces import Space

Readout = Literal["last", "mean"]


@validate_call(config=SETTINGS)
def lstm(
    space: Space, classes: int, *, hidden: PositiveInt = 128, layers: PositiveInt = 1, readout: Readout = "last"
) -> nn.Module:
    """An LSTM, with a linear layer on its last state or on the mean of its states."""
    return Recurrent(nn.LSTM, space.shape, classes, hidden, layers, readout)


@validate_call(config=SETTINGS)
def gru(
    space: Space, classes: int, *, hidden: PositiveInt = 128, layers: PositiveInt = 1, readout: Readout = "last"
) -> nn.Module:
    """The same with a GRU."""
    return Recurrent(nn.GRU, space.shape, classes, hidden, layers, readout)


class Recurrent(nn.Module):
    def __init__(
        self, cell: type[nn.LSTM | nn.GRU], shape: tuple[int, ...], classes: int, hidden: int, layers: int, readout: str
    ) -> None:
        super().__init__()
        if len(shape) < 2:
            raise InputError(f"A recurrent model takes steps × channels, not samples of shape {shape}.")
        self.rnn, self.head = cell(shape[-1], hidden, layers, batch_first=True), nn.Linear(hidden, classes)
        self.readout = readout

    def forward(self, inputs: Tensor) -> Tensor:
        states = self.rnn(inputs.flatten(1, -2))[0]
        scores: Tensor = self.head(states[:, -1] if self.readout == "last" else states.mean(1))
        return scores
