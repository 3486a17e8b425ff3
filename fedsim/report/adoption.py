"""The lines that put a policy into the user's own Flower app."""

import math
import pprint
from typing import Any

from fedsim.config import CONTROL, Federation, Policy
from fedsim.core.results import Results


def adoption(results: Results) -> str | None:
    """For the recommended policy. The user's text is only ever written as a Python literal."""
    if results.recommended in (None, CONTROL):
        return None
    assert results.recommended
    policy = Policy.model_validate(results.experiment["policies"][results.recommended])
    settings = policy.applied_to(Federation.model_validate(results.experiment["federation"]))
    if settings.algorithm == "split":  # a mod acts on weights, and not on activations
        return None
    sizes = list(results.data.sites.values())
    asked, parts = settings.asked(len(sizes)), []
    # The mod sees a change of weights. Under FedSGD that is the gradient times the learning rate.
    unit = settings.lr if settings.one_batch else 1.0
    if settings.one_batch:
        parts.append(
            f"# Each client takes one plain SGD step a round, on {settings.batch_size} samples, at lr = {unit:g}."
        )
    if policy.federation:
        parts.append(f"# Train with these settings: {policy.federation!r}")
    if policy.dp_sgd:
        parts.append(_dp_sgd(policy, settings))
    mods = ["secaggplus_mod"] if policy.secure_aggregation else []
    if policy.client:
        chain = pprint.pformat(_client_list(policy, unit, asked), width=100, sort_dicts=False)
        parts.append(f"import fedsim\n\ndefenses = fedsim.defense_mod({chain})")
        mods.append("defenses")
    if mods:
        secure = "from flwr.client.mod import secaggplus_mod\n" if policy.secure_aggregation else ""
        parts.append(f"{secure}from flwr.clientapp import ClientApp\n\napp = ClientApp(mods=[{', '.join(mods)}])")
    if policy.secure_aggregation:
        parts.append(
            "# On the server, run Flower's SecAggPlusWorkflow. Its defaults round coarsely and overflow in silence:\n"
            f"# set max_weight={max(sizes)}, and clipping_range just above your largest weight."
        )
    if policy.server:
        parts.append(f"# On the server, which this does not stop, apply: {[c.model_dump() for c in policy.server]!r}")
    return "\n\n".join(parts)


def _client_list(policy: Policy, unit: float, asked: int) -> list[dict[str, Any]]:
    chain, clipped = [], False
    for component in policy.client:
        entry = component.model_dump()
        if entry["name"] == "clip":
            entry["max_norm"], clipped = float(f"{entry['max_norm'] * unit:.9g}"), True
        elif entry["name"] == "noise":
            if entry.pop("shared", False):
                entry["multiplier"] /= math.sqrt(asked)
            if entry.get("scale") or (not clipped and unit != 1):
                entry["scale"] = float(f"{(entry.get('scale') or 1.0) * unit:.9g}")
        chain.append(entry)
    return chain


def _dp_sgd(policy: Policy, settings: Federation) -> str:
    given = policy.dp_sgd
    assert given
    steps = "1" if settings.one_batch else settings.local_steps or f"{settings.local_epochs or 1} * len(loader)"
    sigma = (
        f"get_noise_multiplier(\n        target_epsilon={given.epsilon!r}, target_delta={given.delta!r}, "
        f"sample_rate=1 / len(loader), steps={settings.rounds} * {steps}, accountant={given.accountant!r}\n    )"
        if given.epsilon
        else repr(given.sigma)
    )
    return (
        "from opacus import PrivacyEngine\nfrom opacus.accountants.utils import get_noise_multiplier\n\n\n"
        "def make_private(model, optimizer, loader):\n"
        f'    """Train with what this returns. The noise covers {settings.rounds} rounds."""\n'
        f"    sigma = {sigma}\n"
        "    return PrivacyEngine().make_private(\n"
        f"        module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=sigma, "
        f"max_grad_norm={given.max_norm!r}\n    )\n"
    )
