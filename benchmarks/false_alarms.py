"""How often an update of pure noise is said to leak. At α = 0.01 it should be once in a hundred, or less.

python benchmarks/false_alarms.py DATA
"""

import dataclasses

import torch
from scipy.stats import binomtest

from common import arguments, table, workers
from fedsim.core.seeds import generator, seeded
from fedsim.data.dataset import Client, Rows
from fedsim.kinds import kind_of
from fedsim.scoring.significance import ALPHA, Guess, p_values
from samples import case

MODELS = {"cifar10": "lenet", "adult": "mlp", "cola": "transformer", "vowels": "gru", "enzymes": "gcn"}
BATCH, ROWS, UPDATES = 2, 120, 3


def alarms(folder, data, trials, seed):
    """The attacks never see a batch, so their guesses serve for every trial. Each draws new batches and decoys."""
    made, guesses = case(folder, data, {"name": MODELS[data]}, ROWS, seed), []
    rows, seen = Rows.join([made.truth, made.decoys[:ROWS]]), made.observation
    for number in range(UPDATES):
        with seeded(seed, number):
            noise = {key: torch.randn_like(value) for key, value in seen.update.items()}
        made.observation = dataclasses.replace(
            seen, update=noise, protocol=seen.protocol.model_copy(update={"samples": BATCH})
        )
        made.attacked(steps=20)
        batch = {0: torch.arange(BATCH) + BATCH * number}
        guesses.append(Guess("auto", batch, made.guess.inputs, templates=made.guess.templates))
    count, random, kind = 0, generator(seed, "trials"), kind_of(made.space)
    for _ in range(trials):
        drawn = rows[torch.randperm(len(rows), generator=random)[:ROWS]]
        client = Client("client", drawn[: BATCH * UPDATES], drawn[BATCH * UPDATES :], drawn)
        count += p_values(kind, guesses, [client])["auto"] <= ALPHA
    return count


def row(data, count, trials):
    ends = binomtest(count, trials).proportion_ci()
    return data, f"{count} of {trials:,}", f"{ends.low:.1%} to {ends.high:.1%}"


if __name__ == "__main__":
    settings = arguments(__doc__, 1, trials=500)
    with workers() as pool:
        jobs = {data: pool.submit(alarms, settings.data, data, settings.trials, settings.seeds[0]) for data in MODELS}
        table(
            ["Data", "`leaks`", "95% interval"],
            (row(data, job.result(), settings.trials) for data, job in jobs.items()),
        )
