"""Exact recovery, with neither labels nor (for clean gradients) the batch size given.

python benchmarks/exact.py DATA [--seeds 1 2 3 4 5] [--only TEXT]

Each attack has one core, and times are the processor's. On the first seed the peer then gets the
same time, the labels, and the best of three prior weights.
"""

import copy
import dataclasses
import functools
import statistics
import sys
import time

import numpy as np
import torch
from flwr.common.secure_aggregation.quantization import dequantize, quantize
from torch.nn.functional import cross_entropy

import peer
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
    """Each client's gradient is rounded as Flower's SecAgg+ does with its default ranges."""
    np.random.seed(seed)  # Flower draws from it
    parts = [observe(net, *part).update for part in zip(inputs.chunk(8), labels.chunk(8), strict=True)]
    rounded = [dequantize(quantize([v.numpy() for v in part.values()], 8.0, 2**22), 8.0, 2**22) for part in parts]
    total = {key: torch.tensor(sum(arrays)).float() for key, *arrays in zip(parts[0], *rounded, strict=True)}
    return dataclasses.replace(gradient(net, inputs, labels, seed), update=total)


def pruned(net, inputs, labels, seed):
    return observe(net, inputs, labels, keep=0.1)


def noisy(net, inputs, labels, seed):
    return observe(net, inputs, labels, snr=10, seed=seed)


CASES = {  # model, epochs of training, samples, how the update is made
    "mlp512, trained, B = 16": ("mlp512", 20, 16, gradient),
    "mlp512, untrained, B = 64": ("mlp512", 0, 64, gradient),
    "mlp512, trained, B = 64": ("mlp512", 20, 64, gradient),
    "mlp512, trained, B = 96": ("mlp512", 20, 96, gradient),
    "mlp512, untrained, B = 160": ("mlp512", 0, 160, gradient),
    "mlp512, untrained, B = 256": ("mlp512", 0, 256, gradient),
    "mlp512, FedAvg over 20 steps, 32 samples": ("mlp512", 0, 32, fedavg),
    "mlp512, the secure sum of 8 clients × 8 samples": ("mlp512", 0, 64, summed),
    "mlp512, B = 16, 90% pruned": ("mlp512", 0, 16, pruned),
    "mlp512, B = 32, noise at 10 dB SNR": ("mlp512", 0, 32, noisy),
    "cnn, untrained, B = 32": ("cnn", 0, 32, gradient),
    "cnn, trained, B = 32": ("cnn", 1, 32, gradient),
    "lenet, trained, B = 16": ("lenet", 5, 16, gradient),
}


PEER_WEIGHTS = {"mlp512": (2e-5, 2e-4, 2e-3), "cnn": (2e-3, 2e-2, 0.2), "lenet": (2e-3, 2e-2, 0.2)}


def prepare(args, case, seed):
    name, epochs, size, send = case
    inputs, labels = batch(args.data, size, seed)
    return send(model(args.data, name, seed, epochs), inputs, labels, seed), inputs, labels


def attack(args, case, seed):
    seen, inputs, _ = prepare(args, case, seed)
    start = time.process_time()
    result = run_attack(build_attack("exact", {}), seen)
    seconds, scores = time.process_time() - start, psnr(result.inputs, inputs)
    proved = result.inputs[result.certified] if result.certified is not None else result.inputs[:0]
    false = int((psnr(proved, inputs) <= 60).sum()) if len(proved) else 0
    return scores.mean().item(), int((scores > 60).sum()) / len(inputs), len(proved) / len(inputs), false, seconds


def against(args, case, seconds):
    """How many of the peer's steps fit into `seconds`, and what it reaches in them. It takes gradients only."""
    seen, inputs, labels = prepare(args, case, args.seeds[0])
    if seen.protocol.sends == "difference":
        seen = dataclasses.replace(seen, update={key: -value for key, value in seen.update.items()})
    steps = max(10, round(seconds / peer.step_seconds(seen, inputs, labels, time.process_time)))
    return steps, max(peer.attack(seen, inputs, labels, steps=steps, tv=tv).psnr for tv in PEER_WEIGHTS[case[0]])


def rows(args, cases, pool):
    ours = {title: pool.map(functools.partial(attack, args, case), args.seeds) for title, case in cases.items()}
    pending = []
    for title, outcomes in ours.items():
        decibels, exact, proved, false, seconds = zip(*outcomes, strict=True)
        shares = (f"{share:.0%}" for share in (statistics.mean(exact), min(exact), statistics.mean(proved)))
        quality, time_taken = f"{statistics.median(decibels):.1f} ({min(decibels):.1f})", statistics.median(seconds)
        cells = title, quality, *shares, sum(false), f"{time_taken:.0f} s ({max(seconds):.0f})"
        print(*cells, file=sys.stderr, flush=True)
        pending.append((cells, pool.submit(against, args, cases[title], time_taken)))
    for cells, future in pending:
        steps, decibels = future.result()
        yield *cells, f"{steps / 300:.2f}", f"{decibels:.1f}"


if __name__ == "__main__":
    args = arguments(__doc__, seeds=5, only="")
    cases = {title: case for title, case in CASES.items() if args.only in title}
    for name, epochs, *_ in cases.values():
        model(args.data, name, 0, epochs)  # trains it once, before the workers need it
    ours = ("Case", "dB (worst seed)", "Exact", "Worst seed", "Certified", "Falsely", "Time (slowest)")
    with workers() as pool:
        table((*ours, "Time / 300 peer steps", "Peer at equal time, dB"), rows(args, cases, pool))
