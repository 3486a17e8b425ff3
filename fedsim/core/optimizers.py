"""The optimizer of a client under FedAvg, and of the server under FedSGD."""

from torch import nn, optim


def make_optimizer(
    model: nn.Module, *, optimizer: str, lr: float, momentum: float, weight_decay: float
) -> optim.Optimizer:
    if optimizer == "sgd":
        return optim.SGD(model.parameters(), lr=lr, momentum=momentum, weight_decay=weight_decay)
    return (optim.AdamW if optimizer == "adamw" else optim.Adam)(model.parameters(), lr=lr, weight_decay=weight_decay)
