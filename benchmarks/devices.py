"""Checks every method, and training, on CUDA against the CPU, and times both. It fails where CUDA finds clearly less.

python benchmarks/devices.py DATA [--device cuda] [--only exact,epochs,training] [--steps N]
"""

import sys
import time
from functools import partial
from pathlib import Path

import torch
from beyond_images import MLP, named
from epochs import CASES

from common import arguments, table
from federations import simulate
from fedsim.attacks import BUILTINS, attack_transcript, build_attack, run_attack
from fedsim.config import Experiment
from fedsim.core.columns import Category
from fedsim.core.devices import find_device
from fedsim.core.errors import InputError
from fedsim.core.observation import Observation, Protocol
from fedsim.core.seeds import seeded
from fedsim.core.spaces import TableSpace, TextSpace
from fedsim.core.tasks import make_task
from fedsim.core.tasks.next_token import NextToken
from fedsim.data.dataset import Rows
from fedsim.experiment.federation import SimulatedFederation
from fedsim.experiment.spec.auditor import prepare
from fedsim.kinds import kind_of
from fedsim.models import build_model
from fedsim.scoring.many_records import score_many
from fedsim.scoring.score import score
from samples import DATA, Case, at_the_cut, case

TOLERANCE = 0.15
"""How much less of the records, or of the accuracy, CUDA may give. Its rounding sends a search along another path."""


def made_up(space, name, args, size, seed):
    """A case on random records, for the methods that no public data set here suits."""
    with seeded(seed, "case"):
        task = make_task(space.target)
        net, inputs = build_model(name, args, shape=space, classes=task.outputs or 2), space.snap(space_draw(space))
    records = Rows(inputs, task.targets_for(inputs, torch.arange(len(inputs)) % 2))
    task.loss(net(records.inputs[:size]), records.labels[:size]).backward()
    update = {key: value.grad for key, value in net.named_parameters()}
    seen = Observation(model=net, update=update, space=space, protocol=Protocol(samples=size))
    return Case(seen, records[:size], records[size:])


def space_draw(space):
    return space.random(200) if space.discrete else torch.randn(200, *space.shape)


def cases(data, seed):
    """Returns, for each method, a function that makes a case which it is meant for."""

    def public(source, model, size):
        return lambda: case(data, source, model, size, seed)

    codes = TableSpace(columns=tuple(Category(name=name, values=tuple("abcdefghij")) for name in "xyz"))
    words = TextSpace(shape=(8,), tokens=("", *map(str, range(100))), pad=0)
    words = words.model_copy(update={"target": NextToken.describe(words)})
    return {
        **dict.fromkeys(("cosine", "l2", "hybrid", "affine", "linear"), public("cifar10", named("mlp"), 16)),
        "auto": public("cifar10", named("cnn"), 8),
        "exact": public("cifar10", named("mlp"), 96),
        "analytic": public("cifar10", named("mlp"), 1),
        **dict.fromkeys(("conv_span", "layerwise"), public("cifar10", named("torchvision:resnet18"), 2)),
        "april": public("cifar10", named("vit"), 2),
        "unsplit": lambda: at_the_cut(public("cifar10", named("cnn"), 4)(), 2),
        "tableak": public("adult", MLP, 64),
        "combinations": lambda: made_up(codes, "mlp", {"hidden": [64]}, 8, seed),
        **dict.fromkeys(("dager", "tag"), public("cola", named("transformer"), 2)),
        "decode": lambda: made_up(words, "transformer", {}, 2, seed),
        "recurrent": public("vowels", named("lstm"), 1),
        "graph": public("enzymes", named("gcn"), 1),
    }


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def single(name, made, settings, device):
    settings = settings | {"device": device}
    guess, seconds = timed(lambda: run_attack(build_attack(name, settings), made.observation))
    found = score(kind_of(made.space), guess, made.truth, made.decoys).score
    return found.recovered / len(made.truth), found.quality, seconds, "crashed" in " ".join(guess.notes)


def whole_epochs(run, settings, device):
    settings = settings | {"device": device}
    guess, seconds = timed(lambda: attack_transcript(build_attack("epochs", settings), run.transcript))
    seen, records = run.transcript[0], Rows.join([run.members, run.outsiders])
    found = score_many(kind_of(seen.space), guess, records.inputs[None], records.labels, len(run.members), seen.task)
    return found[0].score.recovered / len(run.members), found[0].score.quality, seconds, False


def training(data, policy, device):
    federation = {"clients": 4, "rounds": 3, "device": device}
    settings = {"data": DATA["cifar10"], "model": named("cnn"), "federation": federation, "policies": {"p": policy}}
    spec = prepare(Experiment.model_validate(settings), Path(data))
    simulated = SimulatedFederation(spec, spec.public.policy("p"), 0)
    trained, seconds = timed(lambda: simulated.run(spec.model(), lambda _: None, attacked=[], evaluate=True))
    return trained.rounds[-1].accuracy, 100 * trained.rounds[-1].accuracy, seconds, False


def rows(options, failed):
    seed, steps = options.seeds[0], {"steps": options.steps} if options.steps else {}
    makers, wanted = cases(options.data, seed), options.only.split(",")
    assert {*makers, "epochs"} == set(BUILTINS), "a method has no case"

    def row(title, work):
        (share, quality, seconds, _), theirs = work("cpu"), work(options.device)
        failed.extend([title] * (theirs[3] or theirs[0] < share - TOLERANCE))
        figures = f"{share:.0%}, {theirs[0]:.0%}", f"{quality:.1f}, {theirs[1]:.1f}", f"{seconds:.1f}, {theirs[2]:.1f}"
        return title, *figures, f"{seconds / theirs[2]:.1f}"

    for name in (own for own in makers if own in wanted):
        yield row(f"`{name}`", partial(single, name, makers[name](), steps))
    for key in ("adult", "adam", "mnist") if "epochs" in wanted else ():
        run = simulate(options.data, CASES[key][1], seed)
        yield row(f"`epochs`: {CASES[key][0]}", partial(whole_epochs, run, steps))
    for title, policy in {"": {}, " with DP-SGD": {"dp_sgd": {"sigma": 0.5}}}.items() if "training" in wanted else ():
        yield row(f"Training the cnn{title}", partial(training, options.data, policy))


if __name__ == "__main__":
    options, failed = arguments(__doc__, 1, device="cuda", only=",".join([*BUILTINS, "training"]), steps=0), []
    try:
        torch.ones(1, device=find_device(options.device)).sum().item()  # so that no case pays for the start
    except InputError as error:
        sys.exit(f"Nothing to compare: {error}.")
    heading = ["Case", f"Recovered or accuracy: cpu, {options.device}", "Quality", "Seconds", "Times quicker"]
    table(heading, rows(options, failed))
    sys.exit(f"Weaker or crashed on {options.device}: {', '.join(failed)}" if failed else 0)
