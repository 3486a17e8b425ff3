"""CIFAR-10 batches, the models of the benchmarks, and updates as a client would send them."""

import argparse
import copy
import functools
import io
import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import cross_entropy

from fedsim.attacks import run_attack
from fedsim.core.observation import Observation, Protocol
from fedsim.core.seeds import generator, seeded
from fedsim.core.spaces import ImageSpace
from fedsim.defenses import Prune, Quantise
from fedsim.models import build_model

SPACE = ImageSpace(shape=(3, 32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))
CACHE = Path(__file__).parent / ".cache"
MODELS = {
    "mlp512": ("mlp", {}),
    "mlp512-gelu": ("mlp", {"activation": "gelu"}),
    "cnn": ("cnn", {}),
    "lenet": ("lenet", {}),
    "resnet18": ("torchvision:resnet18", {}),
    "resnet18-groupnorm": ("torchvision:resnet18", {"norm_layer": functools.partial(torch.nn.GroupNorm, 32)}),
    **{f"mlp{width}": ("mlp", {"hidden": [width] * 2}) for width in (128, 256)},
    **{f"mlp-depth{depth}": ("mlp", {"hidden": [512] * depth}) for depth in (1, 2, 4, 8)},
}


@functools.cache
def cifar(data, split):
    """Images as bytes, and labels."""
    cached = CACHE / f"cifar10-{split}.npz"
    if not cached.exists():
        table = pq.read_table(Path(data) / "cifar10" / f"{split}.parquet").to_pydict()
        pixels = np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in table["img"]])
        CACHE.mkdir(exist_ok=True)
        own = cached.with_stem(str(os.getpid()))  # another worker may be reading or writing the same
        np.savez(own, x=pixels.transpose(0, 3, 1, 2).copy(), y=table["label"])
        own.replace(cached)
    with np.load(cached) as arrays:
        return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])


def batch(data, size, seed):
    pixels, labels = cifar(data, "test")
    rows = torch.randperm(len(labels), generator=generator(seed, "batch"))[:size]
    return SPACE.encode(pixels[rows] / 255), labels[rows]


def model(data, name, seed, epochs=0):
    """Untrained, one model a seed. Trained, one model for all seeds: Adam 1e-3, weight decay 5e-4, batches of 128."""
    with seeded(0 if epochs else seed, "model"):
        net = build_model(*MODELS[name], shape=SPACE.shape, classes=10)
    cached = CACHE / f"{name}-{epochs}.pt"
    if epochs and not cached.exists():
        pixels, labels = cifar(data, "train")
        optimizer = torch.optim.Adam(net.parameters(), 1e-3, weight_decay=5e-4, fused=True)
        torch.set_flush_denormal(True)
        for epoch in range(epochs):
            for rows in torch.randperm(len(labels), generator=generator(epoch, "epoch")).split(128):
                optimizer.zero_grad()
                cross_entropy(net(SPACE.encode(pixels[rows] / 255)), labels[rows]).backward()
                optimizer.step()
        torch.set_flush_denormal(False)
        torch.save(net.state_dict(), own := cached.with_stem(str(os.getpid())))
        own.replace(cached)
    if epochs:
        net.load_state_dict(torch.load(cached, weights_only=True))
    net.zero_grad()
    return net.eval()


def observe(net, inputs, labels, *, snr=None, keep=None, bits=None, seed=0):
    """One batch's gradient, with noise at `snr` dB, the share `keep` of its entries, or in `bits`. None is told."""
    client = copy.deepcopy(net)
    keys, parameters = zip(*((k, p) for k, p in client.named_parameters() if p.requires_grad), strict=True)
    update = dict(zip(keys, torch.autograd.grad(cross_entropy(client(inputs), labels), parameters), strict=True))
    if snr is not None:
        std = torch.cat([value.flatten() for value in update.values()]).square().mean().sqrt() * 10 ** (-snr / 20)
        noise = generator(seed, "noise")
        update = {key: value + std * torch.randn(value.shape, generator=noise) for key, value in update.items()}
    if keep is not None:
        update = Prune(keep=keep).apply(update)
    if bits is not None:
        update = Quantise(bits=bits).apply(update)
    return Observation(model=net, update=update, space=SPACE, protocol=Protocol(samples=len(labels)))


def psnr(guess, truth):
    """For each true image, under optimal pairing. Capped at 120 dB."""
    a, b = (SPACE.decode(images.detach()).flatten(1).double() for images in (guess, truth))
    decibels = -10 * (torch.cdist(a, b).square() / a.shape[1] + 1e-12).log10()
    return decibels[linear_sum_assignment(decibels, maximize=True)]


def labels_right(guess, truth):
    """The share of the batch's labels that the counts account for."""
    return torch.minimum(guess.bincount(minlength=10), truth.bincount(minlength=10)).sum().item() / len(truth)


@dataclass
class Outcome:
    psnr: float
    exact: float
    labels: float
    seconds: float


def measure(attack, observation, inputs, labels):
    start = time.perf_counter()
    result = run_attack(attack, observation)
    seconds = time.perf_counter() - start
    scores = psnr(result.inputs, inputs)
    exact = (scores > 60).sum().item() / len(labels)
    return Outcome(scores.mean().item(), exact, labels_right(result.labels, labels), seconds)


def arguments(description, seeds, **options):
    """Seed 0 was used for tuning, so the benchmarks start at 1."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the folder that holds cifar10/train.parquet and cifar10/test.parquet")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(1, seeds + 1)))
    for name, default in options.items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    return parser.parse_args()


def table(heading, rows):
    """Prints Markdown, each row as soon as it is ready."""
    for row in itertools.chain([heading, ["---"] * len(heading)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def workers():
    """A process of one thread for each core that this one may use."""
    cores = len(os.sched_getaffinity(0))
    return ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
