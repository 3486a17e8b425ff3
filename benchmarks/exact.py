"""Exact recovery, with neither labels nor (for clean gradients) the batch size given. Two attacks run at a time.

python benchmarks/exact.py DATA [--seeds 1 2 3 4 5] [--only TEXT]
"""

import copy
import dataclasses
import functools
import statistics
import time

import torch
from torch.nn.functional import cross_entropy

from common import arguments, batch, model, observe, psnr, table, workers
from fedsim.attacks import build_attack, run_attack
from fedsim.core.observation import Protocol


def gradient(net, inputs, labels, seed):
    return dataclasses.replace(observe(net, inputs, labels), protocol=Protocol())


def fedavg(net, inputs, labels, seed):
    """Five epochs of four steps, with momentum and weight decay. The attack is told none of it."""
    client = copy.deepcopy(net)
    optimizer = torch.optim.SGD(client.parameters(), lr=0.002, momentum=0.9, weight_decay=5e-4)
    random = torch.Generator().manual_seed(seed)
    for rows in (rows for _ in range(5) for rows in torch.randperm(len(labels), generator=random).chunk(4)):
        optimizer.zero_grad()
        cross_entropy(client(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    change = {key: value - net.state_dict()[key] for key, value in client.state_dict().items()}
    return dataclasses.replace(observe(net, inputs, labels), update=change, protocol=Protocol(sends="difference"))


def summed(net, inputs, labels, seed):
    parts = [observe(net, *part).update for part in zip(inputs.chunk(8), labels.chunk(8), strict=True)]
    return dataclasses.replace(
        gradient(net, inputs, labels, seed), update={k: sum(p[k] for p in parts) for k in parts[0]}
    )


def pruned(net, inputs, labels, seed):
    return observe(net, inputs, labels, keep=0.1)


def noisy(net, inputs, labels, seed):
    return observe(net, inputs, labels, snr=10, seed=seed)


CASES = {  # model, epochs of training, samples, how the update is made
    "mlp512, untrained, B = 64": ("mlp512", 0, 64, gradient),
    "mlp512, trained, B = 64": ("mlp512", 20, 64, gradient),
    "mlp512, trained, B = 96": ("mlp512", 20, 96, gradient),
    "mlp512, untrained, B = 160": ("mlp512", 0, 160, gradient),
    "mlp512, FedAvg over 20 steps, 32 samples": ("mlp512", 0, 32, fedavg),
    "mlp512, the sum of 8 clients × 8 samples": ("mlp512", 0, 64, summed),
    "mlp512, B = 16, 90% pruned": ("mlp512", 0, 16, pruned),
    "mlp512, B = 32, noise at 10 dB SNR": ("mlp512", 0, 32, noisy),
    "cnn, untrained, B = 32": ("cnn", 0, 32, gradient),
    "cnn, trained, B = 32": ("cnn", 1, 32, gradient),
    "lenet, trained, B = 16": ("lenet", 5, 16, gradient),
}


def attack(args, job):
    (name, epochs, size, send), seed = job
    inputs, labels = batch(args.data, size, seed)
    seen = send(model(args.data, name, seed, epochs), inputs, labels, seed)
    start = time.perf_counter()
    result = run_attack(build_attack("exact", {"steps": 500}), seen)
    seconds, scores = time.perf_counter() - start, psnr(result.inputs, inputs)
    proved = result.inputs[result.certified] if result.certified is not None else result.inputs[:0]
    false = int((psnr(proved, inputs) <= 60).sum()) if len(proved) else 0
    return scores.mean().item(), int((scores > 60).sum()) / size, len(proved) / size, false, seconds


def row(title, outcomes):
    decibels, exact, proved, false, seconds = zip(*outcomes, strict=True)
    shares = (f"{share:.0%}" for share in (statistics.mean(exact), min(exact), statistics.mean(proved)))
    return title, f"{statistics.median(decibels):.1f} dB", *shares, sum(false), f"{statistics.median(seconds):.0f} s"


if __name__ == "__main__":
    args = arguments(__doc__, seeds=5, only="")
    cases = {title: case for title, case in CASES.items() if args.only in title}
    for name, epochs, *_ in cases.values():
        model(args.data, name, 0, epochs)  # trains it once, before the workers need it
    with workers() as pool:
        pending = {t: pool.map(functools.partial(attack, args), [(c, s) for s in args.seeds]) for t, c in cases.items()}
        heading = ("Case", "Median", "Exact", "Exact, worst seed", "Certified", "Falsely", "Time on one core")
        table(heading, (row(title, outcomes) for title, outcomes in pending.items()))
