"""Clients that train together send what each would have sent alone, to the bit."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedsim.clients.trainer import Trainer
from fedsim.core import wire
from fedsim.core.products import linear
from fedsim.core.tensors import digest
from fedsim.flower_compat.messages import delivered, pack, set_sender
from helpers import federate

MODELS = """
from torch import nn

def build(*between):
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 32), *between, nn.ReLU(inplace=True), nn.Linear(32, 10))

class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)

class Branching(nn.Module):
    def forward(self, x):
        return x if x.max() < 1e9 else 0 * x

plain = lambda: build()
dropout = lambda: build(nn.Dropout(0.2))
centred = lambda: build(Centred())
branching = lambda: build(Branching())
"""
FEDAVG = ['federation.algorithm="fedavg"', "federation.batch_size=16"]


@pytest.mark.parametrize(
    ("model", "changes", "together"),
    [
        ("plain", [], True),
        ("plain", [*FEDAVG, "federation.momentum=0.9", "federation.fraction=0.8"], True),
        (
            "plain",
            [*FEDAVG, 'federation.optimizer="adamw"', 'federation.strategy={name="FedProx", proximal_mu=0.1}'],
            True,
        ),
        ("plain", ['policies.p.client=[{name="clip", max_norm=0.1}, {name="noise", multiplier=0.1}]'], True),
        ("dropout", FEDAVG, False),
        ("centred", FEDAVG, False),
        ("branching", FEDAVG, False),
    ],
)
def test_the_model_is_the_same(setup, tmp_path, monkeypatch, model, changes, together):
    (tmp_path / "own.py").write_text(MODELS)
    changes = [f'model={{name="own.py:{model}"}}', "federation.clients=12", "policies.p.client=[]", *changes]
    alone, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda *args: (alone.append(args), update(*args))[1])

    def trained(*more):
        alone.clear()
        return digest(federate(setup(*changes, *more), "p").model.state_dict().values()), len(alone)

    (expected, turns), (found, left) = trained("federation.timeout=600"), trained()
    assert found == expected
    assert left < turns / 2 if together else left == turns


@pytest.mark.parametrize(
    "value", [torch.randn(3, 5), torch.randn(3, 5).T, torch.tensor(2.5), torch.arange(4), torch.zeros(0, 2)]
)
def test_tensors_are_packed_as_flower_does_it(value):
    assert pack({"a": value})["a"] == ArrayRecord({"a": value})["a"]
    found = wire.unpack(pack({"a": value}))["a"]
    assert (found.dtype, found.shape, found.tolist()) == (value.dtype, value.shape, value.tolist())


def test_a_node_cannot_change_what_the_others_are_sent():
    set_sender(1, 1)
    sent = Message(RecordDict({"w": pack({"a": torch.ones(2)}), "c": ConfigRecord({"k": [1]})}), 2, "train")
    own = delivered(sent)
    assert (own.content, own.metadata) == (sent.content, sent.metadata)
    own.content["w"]["a"].data, own.metadata.group_id = b"", "other"
    own.content["c"]["k"].append(2)
    del own.content["w"]
    assert (wire.unpack(sent.content["w"])["a"].tolist(), sent.content["c"]["k"]) == ([1, 1], [1])
    assert not sent.metadata.group_id


@pytest.mark.parametrize(
    "layout", [lambda own: own, lambda own: own.T.contiguous().T, lambda own: own.repeat(1, 2)[:, :200]]
)
def test_a_large_product_and_its_derivatives_are_torchs(layout):
    torch.manual_seed(0)
    parts = [torch.randn(shape, requires_grad=True) for shape in ((120, 200), (150, 200), (150,))]

    def derivatives(function):
        outputs = function(layout(parts[0]), layout(parts[1]), parts[2])
        first = torch.autograd.grad((outputs / 20).sin().sum(), parts, create_graph=True)
        return outputs, *first, *torch.autograd.grad(sum(own.square().sum() for own in first), parts)

    for found, expected in zip(derivatives(linear), derivatives(torch.nn.functional.linear), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
