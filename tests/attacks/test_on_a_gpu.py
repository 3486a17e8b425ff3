"""Every method, and training, keeps its tensors on one device. The GPU is emulated, so this runs everywhere."""

from functools import partial

import pytest
import torch
from emulated_gpu import emulated_gpu
from test_epochs import ADAM, Federation
from test_epochs import mlp as table_mlp
from test_methods import INPUTS, KINDS, LABELS, ROWS, of_model, seen, update_of
from torch import nn

from fedsim.attacks import build_attack, run_attack
from fedsim.core.errors import InputError
from fedsim.defenses import Prune, Quantise
from helpers import federate, gradient_of, make, mlp, noisy, observe, trained_locally


def attack(name, observation, **settings):
    return run_attack(build_attack(name, settings), observation)


def after_steps(optimizer, **training):
    batches = list(zip(INPUTS.split(2), LABELS.split(2), strict=True))
    update = trained_locally(mlp(), batches, optimizer, **training)
    return observe(
        mlp(), update, samples=4, sends="difference", steps=2, optimizer=optimizer.__name__.lower(), **training
    )


def through(model):
    return observe(model, gradient_of(model, INPUTS, LABELS), samples=4)


def pooled():
    body = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*body, nn.LazyLinear(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def pruned_rows():
    whole = of_model("mlp", ROWS, 4, hidden=[64, 64])
    return observe(whole.model, Prune(keep=0.3).apply(whole.update), ROWS, samples=4)


UPDATES = {
    "plain": seen,
    "pruned": lambda: seen(Prune(keep=0.2).apply),
    "quantised": lambda: seen(Quantise(bits=4).apply),
    "noisy": lambda: seen(lambda update: noisy(update, 5)),
    "drowned": lambda: seen(lambda update: noisy(update, -40)),
    "sgd": lambda: after_steps(torch.optim.SGD, lr=0.01),
    "adam": lambda: after_steps(torch.optim.Adam, lr=0.001),
    "gelu": lambda: through(mlp(activation=nn.GELU)),
    "leaky": lambda: through(mlp(activation=nn.LeakyReLU)),
    "batch norm": lambda: through(mlp(between=(nn.BatchNorm1d(128),))),
    "pooled": lambda: through(make(lambda: (model := pooled(), model(INPUTS))[0])),
    "pruned rows": pruned_rows,
}


def assert_runs_there(work):
    with emulated_gpu() as gpu:
        result = work()
        assert gpu.side(result.inputs).type == gpu.side(result.labels).type == "cpu"
    assert gpu.kernels
    assert not [note for note in result.notes if "crashed" in note]


def test_the_emulator_refuses_what_cuda_does():
    with emulated_gpu():
        there, here = torch.ones(2, device="cuda"), torch.ones(2)
        for fault in (lambda: there + here, lambda: here[there.long()], there.numpy, lambda: here.add_(there.sum())):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                fault()
        assert (there * here.sum() + here.to(there))[here.long()].cpu().numpy().tolist() == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in KINDS for name in ("auto", *sorted(KINDS[kind][1]))]
)
def test_each_method_on_its_kind_of_data(kind, name):
    assert_runs_there(partial(attack, name, update_of(kind), steps=3))


@pytest.mark.slow
@pytest.mark.parametrize("update", UPDATES)
def test_auto_on_each_kind_of_update(update):
    assert_runs_there(partial(attack, "auto", UPDATES[update](), steps=3, tune={"exact": {"repairs": 1}}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cosine", "l2", "hybrid", "affine", "linear", "analytic"])
def test_the_general_methods(name):
    assert_runs_there(partial(attack, name, seen(), steps=80 if name == "cosine" else 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"training": ADAM, "build": lambda: table_mlp(extra=lambda: [nn.BatchNorm1d(64)])},
        {"defenses": (Prune(keep=0.2),), "reference": False},
        {"sizes": (24, 36), "drawn": lambda number: [[0], [0, 1], [1], [0, 1]][number]},
    ],
    ids=["sgd", "adam", "pruned", "sum"],
)
def test_whole_epochs(settings):
    federation = Federation(**settings)
    assert federation.transcript
    assert_runs_there(lambda: federation.attack(steps=6).result)


@pytest.mark.parametrize(
    "changes",
    [
        ['model={name="normed.py:build"}', 'federation.algorithm="fedavg"', 'policies.p.client=[{name="guard"}]'],
        ['policies.p.dp_sgd={sigma=0.5, accountant="rdp"}'],
    ],
    ids=["guarded", "dp-sgd"],
)
def test_training_there_gives_the_same_model(setup, changes):
    changes = [*changes, "federation.batch_size=100", "federation.rounds=1"]
    here = federate(setup(*changes), "p").model.state_dict()
    with emulated_gpu() as gpu:
        there = federate(setup(*changes, 'federation.device="auto"'), "p").model.state_dict()
    assert gpu.kernels
    torch.testing.assert_close(there, here)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "expected auto, cpu"), ("cuda:64", "this machine has no cuda:64")]
)
def test_a_wrong_device_is_refused_before_training(setup, device, message):
    with pytest.raises(InputError, match=message):
        setup(f'federation.device="{device}"')
