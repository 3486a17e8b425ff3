"""What the spans of its convolutions give away in an untrained ResNet-18, against gradient matching for as long.

python benchmarks/wall.py DATA [--seeds 1 2 3]
"""

import functools
import statistics
import time

from common import arguments, batch, model, observe, psnr, table, workers
from fedsim.attacks import build_attack, run_attack

NORMS = {  # model, training mode, batch sizes
    "GroupNorm": ("resnet18-groupnorm", False, (1, 4, 8)),
    "BatchNorm, evaluation": ("resnet18", False, (1, 4, 8)),
    "BatchNorm, training": ("resnet18", True, (4, 8, 16)),
}


def compare(args, name, training, size, seed):
    inputs, labels = batch(args.data, size, seed)
    seen = observe(model(args.data, name, seed).train(training), inputs, labels)
    start = time.perf_counter()
    spans = run_attack(build_attack("exact", {}), seen)
    seconds = time.perf_counter() - start
    plain = run_attack(build_attack("cosine", {"seconds": seconds}), seen)
    return psnr(plain.inputs, inputs).mean().item(), psnr(spans.inputs, inputs).mean().item(), seconds


def row(case, outcomes):
    plain, spans, seconds = zip(*outcomes, strict=True)
    gain = statistics.median(ours - theirs for ours, theirs in zip(spans, plain, strict=True))
    ours = f"{statistics.median(spans):.1f} ({min(spans):.1f})"
    return *case, f"{statistics.median(plain):.1f}", ours, f"{gain:+.1f}", f"{statistics.median(seconds):.0f} s"


if __name__ == "__main__":
    args = arguments(__doc__, seeds=3)
    with workers() as pool:
        pending = {
            (norm, size): pool.map(functools.partial(compare, args, name, training, size), args.seeds)
            for norm, (name, training, sizes) in NORMS.items()
            for size in sizes
        }
        heading = ("Normalisation", "B", "`cosine`, dB", "`exact`, dB (worst seed)", "Gain", "Time of each")
        table(heading, (row(case, outcomes) for case, outcomes in pending.items()))
