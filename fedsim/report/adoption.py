"""The lines that put a policy into the user's own Flower app."""

import math
import pprint
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedsim.config import CONTROL, Federation, Policy
from fedsim.core.errors import InputError, abridge
from fedsim.core.results import AuditedApp, Results
from fedsim.core.tensors import is_named
from fedsim.server.secagg import Sharing

Chain = list[dict[str, Any]]


def adoption(results: Results) -> str | None:
    """Return the code that adopts the recommended policy, or None if there is none to give.

    The user's text is only ever written as a Python literal.
    """
    if results.recommended == CONTROL or results.recommended not in results.experiment["policies"]:
        return None
    assert results.recommended
    policy = Policy.model_validate(results.experiment["policies"][results.recommended])
    if results.app:
        return _in_their_style(policy, results.app)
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
        used = (g.accounting.get("accountant") for g in results.policies[results.recommended].guarantees)
        parts.append(_dp_sgd(policy, settings, str(next(filter(None, used), policy.dp_sgd.accountant))))
    frozen = results.experiment["model"].get("freeze") or []
    client, server = _lists(policy, unit, asked, _as_patterns(frozen), _as_patterns)
    if client or server or policy.secure_aggregation:
        parts.append("import fedsim")
    if client or policy.secure_aggregation:
        parts.append(_client(policy, client, asked))
    if server or policy.secure_aggregation:
        weights = list(map(settings.weight, sizes))
        parts.append(_server(policy, server, weights, asked))
    return "\n\n".join(parts)


def withheld_arrays(layers: Sequence[str], arrays: Mapping[str, str]) -> list[str]:
    """Return the keys of the arrays that hold these `layers`. `arrays` has the model's key for each array's."""
    found = [key for key, own in arrays.items() if any(is_named(own, pattern) for pattern in layers)]
    if not found:
        raise InputError(f"withhold: the app's clients send nothing of {abridge(layers)}.")
    return found


def _in_their_style(policy: Policy, app: AuditedApp) -> str | None:
    """Return the lines for an audited app, with its own names and in its own API."""
    client, server = _lists(policy, 1.0, app.asked, app.frozen, lambda layers: withheld_arrays(layers, app.arrays))
    parts = []
    if client or policy.secure_aggregation:
        place = max((at + 1 for at, mod in enumerate(app.mods) if mod.startswith("secagg")), default=0)
        mods = ", ".join([*app.mods[:place], "defenses", *app.mods[place:]])
        made = f"{app.client[1]} = ClientApp({f'client_fn={app.client_fn}, ' * bool(app.client_fn)}mods=[{mods}])"
        note = "# Write what your own line has in place of each ellipsis.\n" * ("..." in made)
        parts.append(
            f"# In {app.client[0]}, in place of the line that makes the ClientApp:\nimport fedsim\n\n"
            f"{_defense_mod(policy, client, app.asked)}\n{note}{made}"
        )
    if server or policy.secure_aggregation:
        name, defended = app.server[1], _server(policy, server, app.weights, app.asked)
        if app.server_fn:
            imports = "from flwr.server import LegacyContext\nfrom flwr.server.workflow import DefaultWorkflow\n"
            made, body = (
                f"{name} = ServerApp()",
                (
                    f"    parts = {app.server_fn}(context)  # the workflow asks all of a round's clients at once\n"
                    "    strategy = (parts.server or parts).strategy\n"
                    "    legacy = LegacyContext(context, parts.config, strategy, parts.client_manager)\n"
                    "    DefaultWorkflow()(defended(grid), legacy)"
                ),
            )
        else:
            imports, made, body = (
                "",
                f"undefended, {name} = {name}, ServerApp()",
                "    undefended(defended(grid), context)",
            )
        parts.append(
            f"# At the end of {app.server[0]}:\nimport fedsim\n{imports}from flwr.serverapp import ServerApp\n\n"
            f"{defended}\n\n\n{made}\n\n\n@{name}.main()\ndef defended_main(grid, context):\n{body}"
        )
    return "\n\n\n".join(parts) or None


def _lists(
    policy: Policy, unit: float, asked: int, frozen: list[str], named: Callable[[list[str]], list[str]]
) -> tuple[Chain, Chain]:
    """Return the client's and the server's defenses, in the units of a change of weights.

    Each noise is given its own scale. `named` says how an app's arrays name some layers.
    """
    chain, bound = [], unit
    for component in (*policy.client, *policy.server):
        entry = component.model_dump()
        if entry["name"] == "clip":
            entry["max_norm"] = bound = float(f"{entry['max_norm'] * unit:.9g}")
        elif entry["name"] == "noise":
            if entry.pop("shared", False):
                entry["multiplier"] /= math.sqrt(asked)
            entry["scale"] = float(f"{entry['scale'] * unit:.9g}") if entry.get("scale") else bound
        elif entry["name"] == "withhold":
            entry = {"name": "withhold", "layers": named(entry["layers"])}
        chain.append(entry)
    client, server = chain[: len(policy.client)], chain[len(policy.client) :]
    untrained = [{"name": "withhold", "layers": frozen}] if frozen else []  # an app sends those too: no noise there
    withheld = [entry for entry in client if entry["name"] == "withhold"]
    return client and untrained + client, server and untrained + withheld + server


def _as_patterns(layers: list[str]) -> list[str]:
    """Return these `layers`, with a module's number written as a pattern.

    The number alone would match another tensor in a bare list of arrays, and so raise no error there.
    """
    return [f"{name}.*" if name.isdecimal() else name for name in layers]


def _client(policy: Policy, chain: Chain, asked: int) -> str:
    made = _defense_mod(policy, chain, asked)
    return f"from flwr.clientapp import ClientApp\n\n{made}\napp = ClientApp(mods=[defenses])"


def _defense_mod(policy: Policy, chain: Chain, asked: int) -> str:
    secure = ", secure_aggregation=True" if policy.secure_aggregation else ""
    shared = any(component.settings.get("shared") for component in policy.client if component.name == "noise")
    note = f"# The noise is one client's part, and is enough only in a sum of {asked}.\n" if shared else ""
    return f"{note}defenses = fedsim.defense_mod({_literal(chain)}{secure})"


def _server(policy: Policy, chain: Chain, weights: Sequence[float], asked: int) -> str:
    options: dict[str, float] = {"max_weight": max(weights)}
    if any(entry["name"] == "noise" for entry in chain):
        options["round_weight"] = sum(weights) * asked / len(weights)
    if policy.secure_aggregation:
        options |= vars(Sharing.plan(policy.secure_aggregation, asked))
    listed = ", ".join(f"{key}={value!r}" for key, value in options.items())
    caution = " The server's own defenses do not stop the server." if chain else ""
    return (
        "\ndef defended(grid):\n"
        f'    """In the ServerApp, start the strategy on what this returns.{caution}"""\n'
        f"    defenses = {_literal(chain)}\n"
        f"    return fedsim.defense_grid(grid, defenses, {listed})"
    )


def _literal(chain: Chain) -> str:
    return pprint.pformat(chain, width=100, sort_dicts=False)


def _dp_sgd(policy: Policy, settings: Federation, accountant: str) -> str:
    given = policy.dp_sgd
    assert given
    steps = "1" if settings.one_batch else settings.local_steps or f"{settings.local_epochs or 1} * len(loader)"
    sigma = (
        f"get_noise_multiplier(\n        target_epsilon={given.epsilon!r}, target_delta={given.delta!r}, "
        f"sample_rate=1 / len(loader), steps={settings.rounds} * {steps}, accountant={accountant!r}\n    )"
        if given.epsilon
        else repr(given.sigma)
    )
    return (
        "from opacus import PrivacyEngine\nfrom opacus.accountants.utils import get_noise_multiplier\n\n\n"
        "def make_private(model, optimizer, loader):\n"
        f'    """Train with what this returns. The noise covers {settings.rounds} rounds.\n\n'
        "    The model needs GroupNorm in place of BatchNorm. Reply with its own state_dict(), and not the wrapper's.\n"
        '    Send no loss or accuracy: no noise covers them.\n    """\n'
        f"    sigma = {sigma}\n"
        "    return PrivacyEngine().make_private(\n"
        f"        module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=sigma, "
        f"max_grad_norm={given.max_norm!r}\n    )\n"
    )
