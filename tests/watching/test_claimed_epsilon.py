"""An app's own differential privacy is accounted for as it ran, and held against what the app claims."""

import math
from collections import namedtuple

import pytest
import torch
from opacus.accountants import RDPAccountant

from fedsim.core.results import Members, PolicyResult
from fedsim.defenses.accounting import gaussian_epsilon
from fedsim.watching.privacy import Account, Claim, refuted
from fedsim.watching.stages import UNDEFENDED
from flower_apps import variant, watch

pytestmark = pytest.mark.filterwarnings("ignore")
SimpleNoising = namedtuple("SimpleNoising", "sigma sample_rate")
FEW = {"held-out": 8}


def entries(update):
    return torch.cat([value.flatten() for value in update.values()])


def test_opacus_is_accounted_for_over_all_rounds_and_its_noise_is_told_to_the_attacks(tmp_path):
    found = watch(tmp_path, "private", config=FEW)
    (given,) = found.trial().guarantees
    assert given.accounting == {"accountant": "prv", "sigma": 4.0, "sample_rate": 0.25, "steps": 12}
    (looser := RDPAccountant()).history = [(4.0, 0.25, 12)]
    assert 0.8 * looser.get_epsilon(1e-5) < given.epsilon < looser.get_epsilon(1e-5)
    assert f"by get_epsilon, but its 12 steps give ε = {given.epsilon:.2f}" in found.warnings
    seen, control = found.first()[0], found.first(UNDEFENDED)[0]
    assert entries(seen.update).std().item() == pytest.approx(seen.protocol.declared_noise, rel=0.05)
    assert entries(control.update).std() < 0.05 * seen.protocol.declared_noise
    assert found.spec.public.controls == {UNDEFENDED: UNDEFENDED, "none": UNDEFENDED}


def test_a_claim_that_holds_is_not_contradicted(tmp_path):
    assert "claims" not in watch(tmp_path, "private", config=FEW | {"num-server-rounds": 1}).warnings


@pytest.mark.parametrize(
    ("edit", "void", "said"),
    [
        (["        engine = ", "        torch.manual_seed(42)\n        engine = "], True, "seed torch's generator"),
        (["class Flower", "torch.manual_seed(0)\n\n\nclass Flower"], True, "seed torch's generator"),
        (["train(model, loader,", "train(model, self.train_loader,"], False, "not drawn by Poisson sampling"),
    ],
    ids=["seeded", "seeded on import", "the old loader"],
)
def test_what_undoes_opacuss_guarantee_is_said(tmp_path, edit, void, said):
    found = watch(tmp_path, variant(tmp_path, "private", client_app=edit), config=FEW | {"num-server-rounds": 1})
    assert said in found.warnings
    assert bool(found.trial().guarantees[0].void) == void


def test_an_epsilon_in_the_config_of_an_app_with_no_noise_is_contradicted(tmp_path):
    folder = variant(tmp_path, "tabular")
    with (folder / "pyproject.toml").open("a") as file:
        file.write("target-epsilon = 2.0\nadam-epsilon = 1e-8\n")
    claims = [text for text in watch(tmp_path, folder).app.warnings if "claims" in text]
    assert claims == ["The app claims ε = 2 in the run config's 'target-epsilon', but no ε holds for it."]


@pytest.mark.parametrize(
    ("app", "edit"),
    [
        (
            "tabular",
            [
                "app = ClientApp()",
                "from flwr.clientapp.mod import LocalDpMod\napp = ClientApp()",
                "@app.train()",
                "@app.train(mods=[MOD])",
            ],
        ),
        (
            "fedprox",
            [
                "app = ClientApp(client_fn=client_fn",
                "from flwr.client.mod import LocalDpMod\napp = ClientApp(client_fn, [MOD]",
            ],
        ),
    ],
)
def test_local_dp_is_held_to_its_true_sensitivity_and_all_its_rounds(tmp_path, app, edit):
    edit = [text.replace("MOD", "LocalDpMod(0.5, 0.5, 1.0, 1e-5)") for text in edit]
    found, std = watch(tmp_path, variant(tmp_path, app, client_app=edit)), 0.5 * math.sqrt(2 * math.log(1.25e5))
    (given,) = found.trial().guarantees
    assert (given.against, given.epsilon) == ("server", pytest.approx(gaussian_epsilon(2**0.5 / std, 1e-5)))
    assert all(part in found.warnings for part in ("LocalDpMod claims ε = 1,", "2 rounds", "can differ by 1."))
    seen = found.first()[0]
    assert entries(seen.update).std().item() == pytest.approx(seen.protocol.declared_noise, rel=0.05)
    assert seen.protocol.declared_noise == pytest.approx(std)
    assert entries(found.first(UNDEFENDED)[0].update).std() < 0.01


def central(tmp_path, app, *, side="Server", sampled=3, client=(), task=()):
    module, made = ("serverapp", "FedAvg()") if app == "tabular" else ("server", "initial_parameters=parameters)")
    name = f"DifferentialPrivacy{side}SideFixedClipping"
    wrapped = (
        f"{made}\n    from flwr.{module}.strategy import {name}\n    strategy = {name}(strategy, 2.0, 0.1, {sampled})"
    )
    return watch(tmp_path, variant(tmp_path, app, server_app=[made, wrapped], client_app=client, task=task))


def test_central_dp_with_equal_weights_has_flowers_epsilon_but_none_against_the_server(tmp_path):
    found = central(tmp_path, "tabular")
    (given,) = found.trial().guarantees
    assert (given.against, given.epsilon) == ("released", pytest.approx(gaussian_epsilon(2**0.5 / 2, 1e-5)))
    assert "equal weight" not in found.warnings
    assert "hides nothing from the server" in found.facts
    released = found.first(view="released")[0]
    assert entries(released.update).std().item() == pytest.approx(released.protocol.declared_noise, rel=0.05)


def test_central_dp_protects_a_heavy_client_less_than_it_means_to(tmp_path):
    found = central(tmp_path, "fedprox")  # of 4, 8 and 12 rows
    assert found.trial().guarantees[0].epsilon == pytest.approx(gaussian_epsilon(2**0.5 * (12 / 24 * 3) / 2, 1e-5))
    assert "weighted by their numbers of examples, so one makes up 50% of the mean" in found.warnings


def test_central_dp_adds_too_little_noise_for_fewer_clients_than_it_was_set_for(tmp_path):
    found = central(tmp_path, "tabular", sampled=6)
    assert found.trial().guarantees[0].epsilon == pytest.approx(gaussian_epsilon(2**0.5, 1e-5))
    assert "for 6 clients of equal weight, but only 3 took part" in found.warnings


def test_central_dp_drops_a_round_in_which_a_client_fails(tmp_path):
    failing = [
        "    trainer(net,",
        "    1 / (context.node_id + msg.content['config']['server-round'] - 3)\n    trainer(net,",
    ]
    found = central(tmp_path, "tabular", client=failing)
    assert "and dropped 1." in found.warnings
    assert found.trial().guarantees[0].epsilon == pytest.approx(gaussian_epsilon(1 / 2, 1e-5))


def test_clipping_on_the_client_needs_the_mod(tmp_path):
    assert "no mod that does it" in central(tmp_path, "tabular", side="Client").trial().guarantees[0].void
    mod = ["@app.train()", "from flwr.clientapp.mod import fixedclipping_mod\n@app.train(mods=[fixedclipping_mod])"]
    found = central(tmp_path, "tabular", side="Client", client=mod)
    assert found.trial().guarantees[0].void is None
    seen = found.first()[0]
    assert entries(seen.update).norm() < 1.001 * seen.protocol.effects[0].norm_bound == 1.001 * 0.1


def test_the_members_that_are_found_contradict_a_claim_that_allows_fewer():
    policy = PolicyResult.model_construct(members=Members(method="list", interval=(0.4, 0.6)))
    claims = [Claim(1.0, 1e-5, "one place"), Claim(4.0, 1e-5, "another")]
    assert [text.partition(":")[0] for text in refuted(claims, policy)] == [
        "The evidence contradicts the ε of 1 in one place"
    ]


def test_a_seed_on_the_server_voids_central_dp(tmp_path):
    made = "strategy = FedAvg()"
    wrapped = "from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Wrapper"
    seeded = f"import numpy; numpy.random.seed(42); {wrapped}; strategy = Wrapper(FedAvg(), 2.0, 0.1, 3)"
    found = watch(tmp_path, variant(tmp_path, "tabular", server_app=[made, seeded]))
    assert "the server seeds NumPy" in found.trial().guarantees[0].void


def test_arrays_beside_the_weights_void_dp_sgd():
    account = Account(uncovered="other arrays")
    account.clients[0].noisings.update([SimpleNoising(4.0, 0.25)])
    assert "also send other arrays" in account.guarantees({})[0].void


def test_uses_that_cannot_be_counted_are_taken_to_be_every_step():
    def epsilon(untraced):
        account = Account(untraced=untraced)
        account.clients[0].passes, account.clients[0].noisings[SimpleNoising(8.0, None)] = 1, 4
        return account.guarantees({})[0].epsilon

    assert epsilon(True) > 1.8 * epsilon(False)
