"""What the server is given, what it may change, and what the released models show."""

import dataclasses
import gc
import types

import pytest
import torch

from fedsim.config import Federation
from fedsim.data.dataset import Rows
from fedsim.experiment.jobs.attack import Attack
from fedsim.experiment.jobs.context import JobContext
from fedsim.experiment.jobs.train import Train
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.experiment.storage.ground_truth import GroundTruth, UpdateRecord
from fedsim.server.released import ReleasedModels
from fedsim.server.strategy import Averaging
from fedsim.server.threat_model import HonestButCurious
from helpers import federate

HEAVY = ("federation.momentum=0.9", "federation.weight_decay=0.01")


def reachable(*roots):
    """Every object that the roots refer to, through closures too, but not through modules or classes."""
    seen, queue = {}, list(roots)
    while queue:
        if id(value := queue.pop()) not in seen and not isinstance(value, type | types.ModuleType):
            seen[id(value)] = value
            function = isinstance(value, types.FunctionType)
            queue += [value.__closure__, value.__defaults__] if function else gc.get_referents(value)
    return seen.values()


def test_an_attacks_job_cannot_reach_the_truth(setup, tmp_path):
    context = JobContext(setup("seed=987654321", "goal.max_recovered=0.5"), tmp_path, 1)
    update = Train("none", 0)(context).updates[0]
    job = Attack(update.for_server(), *context.spec.public.attacks)
    assert context.truth.score(update, job(context.store)).score.recovered == 4

    def secrets(*roots):
        private = Rows | AuditorSpec | GroundTruth | UpdateRecord
        found = reachable(*roots)
        return [
            v for v in found if isinstance(v, private) or (isinstance(v, int | str) and v in (987654321, "digits.npz"))
        ]

    assert secrets(job, context.store) == []
    assert {Rows, int, str} <= set(map(type, secrets(context)))


def test_a_threat_model_changes_what_one_client_is_sent(setup):
    class Silencing(HonestButCurious):
        def tamper(self, weights, server_round, client):
            return weights | {"3.weight": torch.zeros_like(weights["3.weight"])} if client == 1 else weights

    made = setup("adversary.targets=3")
    made = dataclasses.replace(made, public=dataclasses.replace(made.public, threat=Silencing()))
    seen = {capture.nodes[0]: capture.observation for capture in federate(made).captures}
    for client, own in seen.items():  # no gradient passes a layer of zeros
        assert (own.model.state_dict()["3.weight"].any(), own.update["1.weight"].any()) == (client != 1, client != 1)
    assert sorted(seen) == [0, 1, 2]


@pytest.mark.parametrize("changes", [(), HEAVY, ("federation.algorithm=fedavg", "federation.local_steps=2")])
def test_consecutive_models_give_away_the_mean_update(setup, changes):
    trained = federate(setup(*changes, "federation.rounds=3", "adversary.rounds=[1, 2, 3]", "adversary.targets=3"))
    assert [capture.round for capture in trained.released] == [1, 2, 3]
    for step in trained.released:
        sent = [capture.observation.update for capture in trained.captures if capture.round == step.round]
        mean = {key: sum(update[key] for update in sent) / 3 for key in sent[0]}
        torch.testing.assert_close(dict(step.observation.update), mean, atol=1e-6, rtol=0)


def test_the_released_view_is_of_the_models_that_the_strategy_gives(setup, monkeypatch):
    class Halving(Averaging):
        def _step(self, mean):
            super()._step({key: value / 2 for key, value in mean.items()})

    whole = federate(setup()).released[0].observation.update
    monkeypatch.setattr("fedsim.server.app.Averaging", Halving)
    half = federate(setup()).released[0].observation.update
    torch.testing.assert_close(half["1.weight"], whole["1.weight"] / 2, atol=1e-6, rtol=0)


def test_momentum_is_taken_out_of_the_step_after_a_round_with_no_update():
    model, settings = torch.nn.Linear(3, 1, bias=False), Federation(algorithm="fedsgd", momentum=0.9, lr=0.1)
    optimizer, released = torch.optim.SGD(model.parameters(), 0.1, 0.9), ReleasedModels(model, settings)
    for gradient in (torch.ones(1, 3), None, torch.tensor([[1.0, -2, 3]])):
        model.weight.grad = gradient
        optimizer.step()
        released.add(model)
    torch.testing.assert_close(released.step()["weight"], gradient, atol=1e-5, rtol=0)
