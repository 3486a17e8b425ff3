"""How much noise it takes to hide a batch from the test of significance, with and without the matched filter.

python benchmarks/faint.py DATA
"""

import dataclasses

import torch

from common import arguments, table, workers
from fedsim.core.observation import Protocol
from fedsim.core.seeds import seeded
from fedsim.data.dataset import Client, Rows
from fedsim.defenses import Clip, Noise, describe
from fedsim.kinds import kind_of
from fedsim.scoring.significance import ALPHA, Guess, p_values
from samples import case

CASES = {
    "CIFAR-10, `mlp`, B = 16": ("cifar10", "mlp", 16),
    "Adult, `mlp`, B = 16": ("adult", "mlp", 16),
    "CoLA, `transformer`, B = 4": ("cola", "transformer", 4),
}
MULTIPLIERS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
UPDATES = 3


def leaks(folder, data, model, size, multiplier, seed):
    """Whether the verdict is `leaks`, on the guessed samples alone and with the templates."""
    guesses, batches, chain = [], [], [Clip(max_norm=1.0), Noise(multiplier=multiplier, scale=1.0)]
    for number in range(UPDATES):
        made = case(folder, data, {"name": model}, size, UPDATES * seed + number)
        with seeded(seed, number):
            update = chain[1].apply(chain[0].apply(made.observation.update))
        protocol = Protocol(samples=size, defenses=tuple(map(describe, chain)))
        made.observation = dataclasses.replace(made.observation, update=update, protocol=protocol)
        made.attacked(steps=100)
        batches.append(made.truth)
        rows = {0: torch.arange(size) + size * number}
        guesses.append(Guess("auto", rows, made.guess.inputs, templates=made.guess.templates))
    clients = [Client("client", Rows.join(batches), made.decoys, made.decoys)]
    plain = [dataclasses.replace(guess, templates=None) for guess in guesses]
    return [p_values(kind_of(made.space), own, clients)["auto"] <= ALPHA for own in (plain, guesses)]


def rows(pool, settings):
    for name, given in CASES.items():
        jobs = [[pool.submit(leaks, settings.data, *given, m, seed) for seed in settings.seeds] for m in MULTIPLIERS]
        counts = torch.tensor([[job.result() for job in own] for own in jobs]).sum(1).tolist()
        yield name, *(f"{plain} → {filtered}" for plain, filtered in counts)


if __name__ == "__main__":
    with workers() as pool:
        table(["Noise", *MULTIPLIERS], rows(pool, arguments(__doc__, 3)))
