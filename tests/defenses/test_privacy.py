"""DP-SGD, client-level noise, and what each may claim."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional as F

from fedsim.clients.dp_sgd import PrivateModel, check_private, without_batch_norm
from fedsim.config import DpSgd, Federation, Policy
from fedsim.config.policy import SIGMAS
from fedsim.core import wire
from fedsim.core.errors import InputError, RunError
from fedsim.core.tensors import norm
from fedsim.defenses import build_defenses
from fedsim.defenses.accounting import client_guarantees, gaussian_epsilon
from fedsim.defenses.budget import Budget
from fedsim.experiment.jobs.canaries import Infer
from fedsim.experiment.jobs.context import JobContext
from fedsim.runtimes.local import LocalGrid
from helpers import federate, make, mlp, photos

CLIP = {"name": "clip", "max_norm": 2.0}
NOISE = {"name": "noise", "multiplier": 8.0}
PRUNE = {"name": "prune", "keep": 0.1}


def opacus_epsilon(sigma, rate, steps, kind=PRVAccountant):
    accountant = kind()
    for _ in range(steps):
        accountant.step(noise_multiplier=sigma, sample_rate=rate)
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(("accountant", "kind"), [("prv", PRVAccountant), ("rdp", RDPAccountant)])
def test_epsilon_is_opacus_s_over_all_rounds_and_stays_within_the_budget(setup, accountant, kind):
    work = ("federation.algorithm=fedavg", "federation.local_steps=3", "federation.rounds=4")
    made = setup(*work, f'policies.p.dp_sgd={{epsilon=2, accountant="{accountant}"}}')
    (found,) = federate(made, "p").guarantees
    assert (found.accounting["steps"], found.accounting["sample_rate"]) == (12, 4 / 160)
    assert found.epsilon == opacus_epsilon(found.accounting["sigma"], 4 / 160, 12, kind)
    assert 1.98 < found.epsilon <= 2
    assert (found.unit, found.against) == ("record", "server")


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_the_least_and_the_largest_sigma_are_accounted(accountant):
    budgets = (Budget.plan(DpSgd(sigma=sigma, accountant=accountant), Federation(), 1000) for sigma in SIGMAS)
    weak, strong = (budget.guarantee(1000).epsilon for budget in budgets)
    assert 0 <= strong < 0.2 < 1e200 < weak < math.inf


def test_a_client_spends_only_in_the_rounds_that_it_is_asked(setup):
    trained = federate(setup("federation.rounds=9", "federation.fraction=0.3", "policies.p.dp_sgd={sigma=1}"), "p")
    asked = [client for entry in trained.rounds for client in entry.clients]
    assert trained.guarantees[0].accounting["steps"] == max(map(asked.count, asked)) < 9


def test_a_client_refuses_to_go_beyond_its_budget(setup, monkeypatch):
    deliver = LocalGrid._deliver
    monkeypatch.setattr(LocalGrid, "_deliver", lambda grid, message: [deliver(grid, message) for _ in "12"][1])
    with pytest.raises(RunError, match=r"round 2.*budget covers 2 rounds"):
        federate(setup("policies.p.dp_sgd={sigma=1}"), "p")


def test_sigma_zero_clips_each_sample_and_claims_nothing(setup):
    trained = federate(setup("federation.batch_size=8", "policies.p.dp_sgd={sigma=0, max_norm=0.01}"), "p")
    capture = trained.captures[0]
    ((client, rows),) = trained.federation.truth(capture).items()
    batch, model = trained.federation.spec.data.clients[client].train[rows], capture.observation.model
    each = [
        torch.autograd.grad(loss, model[1].weight, retain_graph=True)
        + torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        for loss in F.cross_entropy(model(batch.inputs), batch.labels, reduction="none")
    ]
    expected = sum(first * 0.01 / norm(dict(enumerate(whole))) for first, *whole in each) / 8
    torch.testing.assert_close(capture.observation.update["1.weight"], expected, atol=1e-8, rtol=1e-3)
    assert trained.guarantees == []


@pytest.mark.parametrize(
    "work", [(), ("federation.algorithm=fedavg", "federation.local_steps=5", "federation.momentum=0.5")]
)
def test_dp_sgd_s_noise_is_what_the_attacker_is_told(setup, work):
    seen = federate(setup(*work, "policies.p.dp_sgd={sigma=50, max_norm=0.01}"), "p").captures[0].observation
    std = seen.update["1.weight"].std().item()
    assert std == pytest.approx(seen.protocol.defenses[1]["multiplier"], rel=0.03)
    assert work or std == pytest.approx(50 * 0.01 / 4, rel=0.03)


def test_under_dp_a_reply_holds_nothing_that_depends_on_the_draw(setup, monkeypatch):
    replies, deliver = [], LocalGrid._deliver

    def watch(*args):
        replies.append(copy.deepcopy(reply := deliver(*args)))  # the server frees each update once it is read
        return reply

    monkeypatch.setattr(LocalGrid, "_deliver", watch)
    changes = ("federation.rounds=12", "federation.batch_size=2", 'model={name="normed.py:build"}')
    made = setup(*changes, "policies.p.dp_sgd={sigma=1}")
    federation = federate(made, "p").federation
    sizes = {len(node.batches(federation.resolved.federation, r)[0]) for node in federation.nodes for r in range(1, 13)}
    assert {0, 1, 2, 3} <= sizes
    del replies[: len(federation.nodes)]  # the roll call
    assert {tuple(reply.content) for reply in replies} == {(wire.UPDATE, wire.METRICS)}
    assert {tuple(reply.content[wire.METRICS].values()) for reply in replies} == {(160, 2, 1)}
    assert {tuple(reply.content[wire.UPDATE]) for reply in replies} == {
        tuple(dict(made.model(policy="p").named_parameters()))
    }


def test_batches_are_poisson():
    budget = Budget.plan(DpSgd(sigma=1), Federation(batch_size=10, local_steps=3000), 100)
    batches = budget.batches(100, 0, 1)
    sizes = torch.tensor([len(batch) for batch in batches], dtype=torch.float64)
    assert (sizes.mean().item(), sizes.var().item()) == (pytest.approx(10, abs=0.2), pytest.approx(9, abs=0.8))
    assert (torch.cat(batches).bincount() - 300).abs().max() < 70
    assert all(len(batch.unique()) == len(batch) for batch in batches)


def test_the_clipped_sum_is_that_of_plain_opacus():
    model, (inputs, labels) = make(lambda: nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), *mlp())), photos(6)
    plain = GradSampleModule(copy.deepcopy(model))
    optimizer = DPOptimizer(
        torch.optim.SGD(plain.parameters()), noise_multiplier=0, max_grad_norm=1.5, expected_batch_size=6
    )
    F.cross_entropy(plain(inputs.requires_grad_()), labels).backward()
    optimizer.pre_step()
    for ours, theirs in zip(PrivateModel(model).clipped_sum(inputs, labels, 1.5), plain.parameters(), strict=True):
        torch.testing.assert_close(ours / 6, theirs.grad, atol=1e-6, rtol=1e-3)


@pytest.mark.slow
def test_resnet18_trains_under_dp_sgd_and_its_own_control_is_changed_too(setup):
    small = ("federation.rounds=1", "federation.clients=2", "data.limit=40", "adversary.targets=1")
    made = setup(*small, 'model={name="torchvision:resnet18"}', "policies.p.dp_sgd={sigma=1}")
    assert "20 BatchNorm layer(s) became GroupNorm" in made.model_changes()[0]
    assert isinstance((start := made.model()).bn1, nn.BatchNorm2d)
    for policy in ("none (GroupNorm)", "p"):
        trained = federate(made, policy)
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in trained.model.modules())
        assert len(trained.rounds[0].clients) == 2
        assert not torch.equal(trained.model.conv1.weight, start.conv1.weight)


@pytest.mark.parametrize("width", [2, 6, 16, 50, 128])
def test_the_replacement_of_batchnorm_keeps_the_signal(width):
    model = nn.Sequential(nn.BatchNorm1d(width))
    assert without_batch_norm(model) == 1
    assert model(make(lambda: torch.randn(50, width))).std() > 0.8


class Odd(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.first, self.last, self.extra = nn.Linear(432, 10), nn.Linear(10, 10), extra

    def forward(self, x):
        return self.last(self.extra(self, self.first(x.flatten(1))))


@pytest.mark.parametrize(
    ("extra", "message"),
    [(lambda _, h: h - h.mean(0), "rest of its batch"), (lambda net, h: F.linear(h, 30 * net.last.weight), "wrongly")],
)
def test_a_model_that_would_void_epsilon_is_refused(extra, message):
    with pytest.raises(InputError, match=message):
        check_private(make(lambda: Odd(extra)), *photos(3))


def guarantees(rounds=5, summed=(0, 1, 2, 3), weights=(1, 1, 1, 1), **policy):
    defenses = build_defenses(Policy.model_validate(policy), {}, clients=4)
    found = client_guarantees(
        defenses, 1e-5, weights=dict(enumerate(weights)), asked=[range(4)] * rounds, summed=[summed] * rounds
    )
    return {(given.mechanism, given.against): given.epsilon for given in found}


@pytest.mark.filterwarnings("ignore")
def test_client_level_epsilons_are_opacus_s_for_the_right_sensitivity():
    def expected(multiplier):
        return pytest.approx(opacus_epsilon(multiplier, 1.0, 5), abs=0.015)  # the accountant adds 0.01

    shared = {"client": [CLIP, NOISE | {"shared": True}], "secure_aggregation": True}
    assert guarantees(client=[CLIP, PRUNE, NOISE, PRUNE]) == {("local noise", "server"): expected(8 / 2)}
    assert guarantees(client=[CLIP, NOISE | {"scale": 1.0}]) == {("local noise", "server"): expected(4 / 2)}
    assert guarantees(client=[CLIP], server=[NOISE]) == {("central noise", "released"): expected(8)}
    assert guarantees(server=[CLIP, NOISE]) == {("central noise", "released"): expected(8)}
    assert guarantees(**shared) == {("shared noise", "server"): expected(8 / 2)}
    assert guarantees(**shared, summed=(2, 3)) == {("shared noise", "server"): expected(8 / 2 * math.sqrt(2 / 4))}
    assert guarantees(**shared, weights=(3, 1, 1, 1)) == {("shared noise", "server"): expected(4 * math.sqrt(12) / 6)}


@pytest.mark.parametrize(
    "policy",
    [
        {"client": [NOISE]},
        {"client": [NOISE, CLIP]},
        {"client": [CLIP, NOISE | {"multiplier": 0}]},
        {"client": [CLIP, {"name": "quantise", "bits": 2}, NOISE]},
        {"client": [CLIP, PRUNE | {"error_feedback": True}, NOISE]},
        {"server": [NOISE]},
        {"server": [CLIP, PRUNE, NOISE]},
    ],
)
def test_without_a_bound_on_the_sensitivity_no_epsilon_is_claimed(policy):
    assert guarantees(**policy) == {}


@given(st.floats(1e-3, 1e6), st.floats(1.01, 10))
def test_epsilon_grows_with_mu(mu, factor):
    assert 0 <= gaussian_epsilon(mu, 1e-5) < gaussian_epsilon(mu * factor, 1e-5) < math.inf


def test_central_noise_has_a_fixed_denominator(setup):
    policy = 'policies.p.server=[{name="clip", max_norm=0.01}, {name="noise", multiplier=1e-9}]'
    made = setup(policy, "federation.rounds=1", "adversary.targets=3", "federation.lr=1000.0")  # far above rounding
    made.data.clients[1].train.inputs.fill_(torch.nan)
    trained = federate(made, "p")
    sent = [capture.observation.update for capture in trained.captures]
    expected = sum(update["1.weight"] * 0.01 / norm(update) for update in sent) / 3
    assert len(sent) == 2
    torch.testing.assert_close(trained.released[0].observation.update["1.weight"], expected, atol=1e-9, rtol=1e-4)


def canaries(setup, tmp_path, policy, seed=0):
    made = setup("federation.rounds=10", "federation.batch_size=80", "adversary.canaries=300", f"seed={seed}", policy)
    return Infer("p")(JobContext(made, tmp_path, 1)).views, federate(made, "p").guarantees


@pytest.mark.parametrize("seed", range(3))
def test_the_lower_bound_stays_below_the_accounted_epsilon(setup, tmp_path, seed):
    views, (accounted,) = canaries(setup, tmp_path, "policies.p.dp_sgd={epsilon=1}", seed)
    assert views["received"].epsilon_lower < accounted.epsilon
    assert views["received"].true_positive_rate < 0.15


def test_the_lower_bound_exposes_noise_that_is_ten_times_too_small(setup, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.clients.dp_sgd.gaussian", lambda like, _: torch.randn_like(like) / 10)
    views, (accounted,) = canaries(setup, tmp_path, "policies.p.dp_sgd={epsilon=1}")
    assert views["received"].epsilon_lower > accounted.epsilon


def test_canaries_tell_the_two_views_of_central_noise_apart(setup, tmp_path):
    views, _ = canaries(
        setup, tmp_path, 'policies.p.server=[{name="clip", max_norm=0.01}, {name="noise", multiplier=9}]'
    )
    assert views["received"].auc > 0.85 > 0.6 > views["released"].auc
