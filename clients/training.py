"""Local training is what a client computes in one round."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from fedsim.config import Federation
from fedsim.core.frozen import changing_state
from fedsim.core.local_training import LocalTraining
from fedsim.core.losses import Loss
from fedsim.core.seeds import generator
from fedsim.core.tensors import Tensors, floating, rounded, trainable


def plan_batches(rows: int, settings: Federation, seed: int, server_round: int) -> list[Tensor]:
    """Draw the row numbers of each local step. Whoever holds the client's seed can repeat this; the server cannot."""
    random = generator(seed, "batches", server_round)

    wanted = settings.batch_size * (settings.steps(rows) + 2)  # cutting up all the rows may take longer than training

    def epoch() -> list[Tensor]:
        batches = list(torch.randperm(rows, generator=random)[:wanted].split(settings.batch_size))
        if len(batches) > 1 and len(batches[-1]) == 1 < settings.batch_size:
            batches[-2:] = [torch.cat(batches[-2:])]  # BatchNorm cannot train on a lone row
        return batches

    first = epoch()
    if settings.one_batch:
        return [first[0][: settings.batch_size]]
    steps = settings.local_steps or len(first) * (settings.local_epochs or 1)
    return [*first, *(batch for _ in range(1, math.ceil(steps / len(first))) for batch in epoch())][:steps]


Backward = Callable[[Tensor, Tensor], None]
"""A backward pass takes a batch's inputs and labels, and sets the parameters' ``grad``."""


def local_update(
    model: nn.Module,
    weights: Tensors,
    batches: Iterable[tuple[Tensor, Tensor]],
    settings: Federation,
    loss: Loss,
    private: Backward | None = None,
    proximal_mu: float = 0.0,
) -> Tensors:
    """Compute the gradient (FedSGD) or the change of the weights (FedAvg), and the change of the buffers.

    A parameter that no batch used is left out. With a `private` gradient the buffers are too, since no accountant
    covers them. `loss` is the task's. `proximal_mu` is the weight of FedProx's proximal term. The work is done on
    the model's device, and the update is on the CPU.
    """
    device = next(model.parameters()).device
    weights = {key: value.to(device) for key, value in rounded(weights, settings.precision).items()}
    model.load_state_dict(weights, strict=False)  # frozen weights are not sent
    training = LocalTraining(**settings.optimizing())
    optimizer = training.make_optimizer(model.parameters()) if settings.algorithm == "fedavg" else None
    used = set[str]()
    for inputs, labels in ((inputs.to(device), labels.to(device)) for inputs, labels in batches):
        model.zero_grad()
        if private:
            private(inputs, labels)
        else:
            _backward(model, inputs, labels, loss, settings.precision)
        used.update(key for key, parameter in model.named_parameters() if parameter.grad is not None)
        if optimizer:
            for key, parameter in trainable(model).items() if proximal_mu else ():
                if key in used:
                    pull = proximal_mu * (parameter.detach() - weights[key])
                    parameter.grad = pull if parameter.grad is None else parameter.grad + pull
            optimizer.step()
        if settings.precision != "float32":
            model.load_state_dict(rounded(changing_state(model), settings.precision), strict=False)
    state = floating(model.state_dict())
    update = {key: state[key] - weights[key] for key, _ in model.named_buffers() if key in state and not private}
    for key, parameter in model.named_parameters():
        if optimizer and key in used:
            update[key] = state[key] - weights[key]
        elif parameter.grad is not None:
            update[key] = parameter.grad
    return {key: value.cpu() for key, value in update.items()}


def _backward(model: nn.Module, inputs: Tensor, labels: Tensor, loss: Loss, precision: str) -> None:
    """Set the gradients. In half precision the layers compute in that type, and the loss in float32."""
    if precision == "float32":
        loss(model(inputs), labels).backward()
        return
    with torch.autocast(inputs.device.type, getattr(torch, precision.removesuffix("-mixed"))):
        outputs = model(inputs)
    loss(outputs.float(), labels).backward()
    gradients = {key: own.grad for key, own in model.named_parameters() if own.grad is not None}
    for key, value in rounded(gradients, precision).items():
        gradients[key].copy_(value)
