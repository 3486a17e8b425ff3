"""Estimates how long a run will take, from a few timed steps of training."""

import copy
import math
import time
from collections.abc import Callable

import torch

from fedsim.attacks import reads_transcripts
from fedsim.attacks.base import NOMINAL_SECONDS
from fedsim.attacks.inference.members import AttributeAttack, Budget, FinalModelAttack
from fedsim.attacks.methods.epochs import plan
from fedsim.attacks.methods.epochs.settings import AdamModel, MomentumModel
from fedsim.core.columns import Category
from fedsim.core.seeds import seeded, threads
from fedsim.core.spaces import TableSpace
from fedsim.defenses import defend
from fedsim.experiment.jobs.attack_members import LABEL_VERSIONS
from fedsim.experiment.spec.auditor import AuditorSpec
from fedsim.experiment.spec.policy import ResolvedPolicy
from fedsim.experiment.spec.tampering import ploys
from fedsim.experiment.storage.candidates import ENOUGH_FOR_ATTRIBUTES, ENOUGH_OUTSIDERS, MAX_MEMBERS
from fedsim.kinds import kind_of
from fedsim.scoring.intervals import updates_needed

START_SECONDS = 8.0
MESSAGE_SECONDS = (1.5e-3, 1.2e-8)
"""The seconds of one client's round beside its training: a fixed part, and a part for each parameter."""
RUNTIME_SECONDS = {"local": 0.0, "ray": 0.1, "deployment": 0.7}
"""The seconds that each runtime adds to a message."""
PRIVATE_FACTOR = 3.0
SECURE_SECONDS = (0.03, 1.5e-7)
ATTACK_STEPS = 700
"""The steps of a typical search. Exact recovery ends sooner, and a noisy update takes longer."""
PASSES_A_STEP = 5.0
"""The cost of one step of an attack, in steps of training."""
STEP_SECONDS = 3e-3
USUALLY_BROKEN = 128
"""The samples behind an update above which the stress test is likely to run."""
PASSES_A_CANDIDATE = 15.0
"""The cost of following one candidate through one round, in steps of training on one record."""
TRAP_SECONDS, REHEARSALS = 5.0, 8
"""The seconds in which a tampering server prepares, and the client's rounds that it usually plays."""
MOST_LIST_SECONDS = 120.0
"""The seconds in which an attack on a list uses up its budget."""


def estimate_seconds(spec: AuditorSpec, workers: int, runtime: str) -> float:
    """Estimate the run's seconds.

    Expect the real time within a factor of three: it depends on what the attacks find.
    """
    experiment, sizes, model = spec.experiment, spec.sizes, copy.deepcopy(spec.model())
    adversary, rows = experiment.adversary, spec.rows(experiment.federation.batch_size)
    update = {key: torch.randn_like(value) for key, value in model.named_parameters() if value.requires_grad}
    parameters = sum(value.numel() for value in update.values())
    step = _timed(lambda: spec.public.task.loss(model(rows.inputs.clone()), rows.labels).backward())
    trials, updates, samples, transcripts = [], 0.0, 0, 0.0
    for name in spec.public.controls:
        resolved = spec.public.policy(name)
        settings, asked = resolved.federation, resolved.federation.asked(len(sizes))
        steps = sum(map(settings.steps, sizes)) / len(sizes)
        work = (
            steps
            * step
            * math.sqrt(settings.batch_size / len(rows))
            * (PRIVATE_FACTOR if resolved.policy.dp_sgd else 1)
        )
        work += _timed(lambda resolved=resolved: defend(update, copy.deepcopy(resolved.defenses.client)))  # type: ignore[misc]
        for fixed, each in (MESSAGE_SECONDS, *([SECURE_SECONDS] if resolved.sharing else [])):
            work += fixed + each * parameters
        work += RUNTIME_SECONDS[runtime] * (5 if resolved.sharing else 1)
        testing = min(settings.rounds, spec.evaluations(model)) * len(spec.data.test) / len(rows) * step / 8
        trials.append(settings.rounds * asked * work * (experiment.repeats + bool(adversary.canaries) / 2) + testing)
        if adversary.tamper:
            trials.append(len(ploys(resolved)) * (TRAP_SECONDS + (settings.rounds * asked + REHEARSALS) * work))
        if adversary.members:
            trials.append(_members_seconds(spec, name, step / len(rows), steps * settings.batch_size))
        samples = max(samples, resolved.samples(min(sizes)))
        seen = (1 if resolved.sharing else min(spec.targets, asked)) + adversary.released / 2
        updates += seen * len(experiment.attacked_rounds(settings.rounds)) * experiment.repeats
        whole = _transcripts_seconds(spec, resolved, parameters)
        transcripts += whole * experiment.repeats
        large = not whole and resolved.samples(min(sizes)) > USUALLY_BROKEN
        updates += spec.targets * (adversary.stress_test and large)
    further = not transcripts or samples <= USUALLY_BROKEN
    if further and experiment.goal and (limit := experiment.goal.max_recovered) and limit < 1:
        updates += updates_needed([], limit, adversary.max_updates) or 0
    a_step = STEP_SECONDS + PASSES_A_STEP * step * math.sqrt(min(samples, USUALLY_BROKEN) / len(rows))
    effort = kind_of(spec.space).effort
    attacks = sum(
        getattr(attack, "seconds", None)
        or (getattr(attack, "steps", None) or min(ATTACK_STEPS, 2 * NOMINAL_SECONDS / a_step)) * a_step * effort
        for attack in spec.public.attacks.values()
    )
    return START_SECONDS + (sum(trials) + updates * attacks + transcripts) / workers


def _transcripts_seconds(spec: AuditorSpec, resolved: ResolvedPolicy, parameters: int) -> float:
    """Estimate the seconds of the attacks on one trial's transcripts, which are none where those do not apply."""
    adversary, sizes, settings = spec.experiment.adversary, sorted(spec.sizes), resolved.federation
    whole = resolved.samples(sizes[0]) >= plan.MIN_PASSES * sizes[0]
    if not (adversary.transcript and whole) or spec.space.discrete or settings.cut:
        return 0.0
    everyone = min(plan.MAX_RECORDS, int(sum(sizes) * min(1.0, settings.fraction * settings.rounds)))
    targets = [(1.0, everyone)] if resolved.sharing else [(1.0, size) for size in sizes[: spec.targets]]
    targets += [(0.5, everyone)] * (adversary.released and not resolved.sharing)
    adaptive = settings.optimizer != "sgd" and not settings.one_batch
    with_momentum = settings.momentum and not settings.one_batch and not resolved.policy.dp_sgd
    model = AdamModel() if adaptive else MomentumModel()
    stages = min(settings.steps(sizes[0]), model.stages) if adaptive or with_momentum else 1
    products = parameters * (2 if adaptive else 1)  # Adam's division costs about as much as the products
    costs = [(odds, plan.Cost(min(size, plan.MAX_RECORDS), stages, products, parameters)) for odds, size in targets]
    return sum(
        odds * (getattr(attack, "seconds", None) or (getattr(attack, "steps", None) or cost.steps()) * cost.seconds)
        for attack in filter(reads_transcripts, spec.public.attacks.values())
        for odds, cost in costs
    )


def _members_seconds(spec: AuditorSpec, policy: str, record: float, drawn: float) -> float:
    """Estimate the tests on one policy's real records.

    A step of training takes `record` seconds for each record, and a client has `drawn` records in a round.
    """
    adversary, resolved, sizes = spec.experiment.adversary, spec.public.policy(policy), spec.sizes
    settings, size = resolved.federation, sum(sizes) / len(sizes)
    most, held = MOST_LIST_SECONDS * adversary.members_effort, len(spec.data.test)
    final = min(most, FinalModelAttack().models * settings.rounds * drawn * len(sizes) * record / 2)
    if settings.algorithm == "split":
        return final
    rounds = min(settings.rounds, Budget().passes * max(1.0, size / drawn))

    def listed(clients: int, versions: int = 1) -> float:
        members = min(MAX_MEMBERS, clients * min(size, settings.rounds * drawn))
        candidates = members + min(held, max(members, ENOUGH_OUTSIDERS if versions == 1 else ENOUGH_FOR_ATTRIBUTES))
        return min(most, PASSES_A_CANDIDATE * record * rounds * candidates * versions)

    clients, targets = (len(sizes), 1) if resolved.sharing else (1, min(spec.targets, len(sizes)))
    columns = spec.space.columns if isinstance(spec.space, TableSpace) else ()
    values = [
        own.width if isinstance(own, Category) else 10 for own in columns if own.name in spec.experiment.data.sensitive
    ]
    versions = [
        min(len(spec.data.classes) or 10, LABEL_VERSIONS),
        *(min(n, AttributeAttack().versions) for n in values),
    ]
    released = listed(len(sizes)) * (adversary.released and not resolved.sharing) / 2
    return (targets + 0.3) * listed(clients) + sum(listed(clients, count) for count in versions) + released + final


def _timed(work: Callable[[], object]) -> float:
    """Return the least seconds that `work` takes in a few runs on one thread."""
    times: list[float] = []
    with threads(1), seeded(0, "estimate"):
        while len(times) < 4 and sum(times) < 1:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return min(times)
