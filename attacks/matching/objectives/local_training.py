"""Replays a client's local steps, so that a FedAvg difference can be matched without approximation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.attacks.analysis.targets import TargetModel
from fedsim.attacks.matching.parts import Objective
from fedsim.attacks.tracing.instrumented_model import Pass
from fedsim.attacks.tracing.intercept import Call, intercept, without_dropout
from fedsim.attacks.tracing.linear_layers import normalise_batch
from fedsim.core.errors import AttackError
from fedsim.core.local_training import Moments
from fedsim.core.observation import Observation
from fedsim.core.tensors import Tensors

MAX_STEPS = 64
"""The most local steps that are replayed. Each keeps a copy of the weights for the backward pass."""


class _Stateless(nn.Module):
    """Runs the model without dropout, whose masks are unknown, and without changes to running statistics."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        def handle(call: Call) -> object:
            if call.normalises_batch:
                return normalise_batch(call)
            return without_dropout(call)

        return intercept(self.model, inputs.clone(), handle)


def replay(observation: Observation, inputs: Tensor, labels: Tensor, softness: float = 0.5) -> Tensors:
    """Return the change of the weights after training on consecutive batches of `inputs`, round and round.

    The result is differentiable. Adam's step is nearly a sign, so its derivative is that of an Adam whose ε is
    `softness` times a typical entry.
    """
    training, model = observation.protocol.training, _Stateless(observation.model)
    if not training or not training.steps or training.steps > MAX_STEPS:
        raise AttackError(f"unrolling needs the learning rate and the number of local steps, at most {MAX_STEPS}")
    size = training.batch_size or math.ceil(len(inputs) / training.steps)
    batches = list(zip(inputs.split(size), labels.split(size), strict=True))
    sent = {key: value.detach().to(inputs.device) for key, value in observation.model.named_parameters()}
    change = {key: torch.zeros_like(sent[key], requires_grad=True) for key in sent if key in observation.update}
    sent |= {key: value.to(inputs.device, copy=True) for key, value in observation.model.named_buffers()}
    moments = Moments()
    for step in range(training.steps):
        weights = {key: sent[key] + change[key] for key in change}
        batch, targets = batches[step % len(batches)]
        state = {f"model.{key}": value for key, value in (sent | weights).items()}
        loss = F.cross_entropy(torch.func.functional_call(model, state, (batch,)), targets)
        found = torch.autograd.grad(loss, list(weights.values()), create_graph=True, materialize_grads=True)
        gradients = dict(zip(weights, found, strict=True))
        moves, after = training.step(weights, gradients, moments)
        for key, move in moves.items():
            if observation.protocol.adaptive:
                typical = (after.second[key] / (1 - training.betas[1] ** after.steps)).sqrt().mean().item()
                softer = training.model_copy(update={"eps": training.eps + softness * typical})
                soft = softer.step(weights, {key: gradients[key]}, moments)[0][key]
                move = soft + (move - soft).detach()
            change[key] = change[key] + move
        moments = after
    return change


class Replay(Objective):
    """Measures one minus the cosine between one restart's replayed change and the observed one."""

    def __init__(self, observation: Observation) -> None:
        self.observation = observation

    def __call__(self, seen: Pass, targets: TargetModel, progress: float) -> Tensor:
        change = replay(self.observation, seen.batch, targets.values)
        guess = torch.cat([value.flatten() for value in change.values()])
        target = torch.cat([self.observation.update[key].flatten() for key in change]).to(guess)
        return 1 - F.cosine_similarity(guess, target, dim=0, eps=1e-30)[None]
