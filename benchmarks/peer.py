"""The peer: Inverting Gradients as the `breaching` package ships it, given the labels."""

import contextlib
import io
import time
import warnings
from types import SimpleNamespace

import breaching
import torch

from common import SPACE, Outcome, psnr


def attack(observation, inputs, labels, *, steps, tv, seed=0):
    """The peer's own schedule, over `steps` steps, with total variation weighted by `tv`."""
    overrides = [f"optim.max_iterations={steps}", f"regularization.total_variation.scale={tv}"]
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        settings = breaching.get_attack_config("invertinggradients", overrides)
    model = observation.model
    metadata = SimpleNamespace(shape=SPACE.shape, mean=SPACE.mean, std=SPACE.std, modality="vision", classes=10)
    payload = {"parameters": list(model.parameters()), "buffers": list(model.buffers()), "metadata": metadata}
    shared = {
        "gradients": [observation.update[key] for key, _ in model.named_parameters()],
        "buffers": None,
        "metadata": {"num_data_points": len(labels), "labels": labels.sort().values, "local_hyperparams": None},
    }
    torch.manual_seed(seed)
    start = time.perf_counter()
    attacker = breaching.attacks.prepare_attack(model, torch.nn.CrossEntropyLoss(), settings)
    result, _ = attacker.reconstruct([payload], [shared], {})
    seconds = time.perf_counter() - start
    return Outcome(psnr(result["data"], inputs).mean().item(), 0.0, 1.0, seconds)


def step_seconds(observation, inputs, labels, clock=time.perf_counter):
    def seconds(steps):
        start = clock()
        attack(observation, inputs, labels, steps=steps, tv=0.01)
        return clock() - start

    seconds(3)  # warms up
    return (seconds(50) - seconds(10)) / 40
