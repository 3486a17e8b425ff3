"""Speed and strength against the peer, in one run. The peer gets the labels and its best prior weight; we get neither.

python benchmarks/against_peer.py DATA [--seeds 1 2 3] [--peer-seconds 120] [--full-steps 24000] [--only MODEL]
"""

from statistics import median

import torch

import peer
from common import arguments, batch, measure, model, observe, table
from fedsim.attacks import build_attack

CASES = [  # model, batch, the share of the peer's time that `cosine` gets, the peer's prior weights to choose from
    ("mlp512", 16, 1 / 10, (0.002, 0.0002, 0.00002)),
    ("cnn", 4, 1 / 3, (0.2, 0.02, 0.002)),
]
STEPS = (25, 50, 100, 200, 400, 800, 1600)
"""The steps that `auto` is given in turn, until it has the peer's quality."""


def to_quality(quality, *case):
    """Returns the first attempt that reaches the quality, or else the last."""
    for steps in STEPS:
        if (found := measure(build_attack("auto", {"steps": steps}), *case)).psnr >= quality:
            break
    return found


def compare(args, name, size, share, weights):
    """The peer tries every weight on the first seed, and keeps the one that the truth says is best."""
    theirs, matched, automatic, steps, cases = [], [], [], None, []
    for seed in args.seeds:
        inputs, labels = batch(args.data, size, seed)
        cases.append(case := (observe(model(args.data, name, seed), inputs, labels), inputs, labels))
        steps = steps or round(args.peer_seconds / peer.step_seconds(*case))
        tries = {tv: peer.attack(*case, steps=steps, tv=tv, seed=seed) for tv in weights}
        weights = [max(tries, key=lambda tv: tries[tv].psnr)]
        theirs.append(best := tries[weights[0]])
        matched.append(measure(build_attack("cosine", {"seconds": 0.95 * share * best.seconds}), *case))
        automatic.append(to_quality(best.psnr, *case))
    yield row(f"{name}, B = {size}", f"{steps:,}, {weights[0]}", theirs, matched, automatic)
    if args.full_steps:
        full = peer.attack(*cases[0], steps=args.full_steps, tv=weights[0], seed=args.seeds[0])
        ours = matched[:1], [to_quality(full.psnr, *cases[0])]
        yield row(f"The same, seed {args.seeds[0]} alone", f"{args.full_steps:,}, {weights[0]}", [full], *ours)


def row(title, setting, theirs, *ours):
    cells = [f"{median(own.psnr for own in theirs):.1f} dB in {median(own.seconds for own in theirs):.0f} s"]
    for side in ours:
        ratio = median(b.seconds / a.seconds for a, b in zip(side, theirs, strict=True))
        cells.append(f"{median(own.psnr for own in side):.1f} dB in 1/{ratio:.0f} of the time")
    return title, setting, *cells


if __name__ == "__main__":
    args = arguments(__doc__, seeds=3, peer_seconds=120.0, full_steps=24_000, only="")
    torch.set_num_threads(1)
    heading = ("Case", "Peer's steps, weight", "Peer", "`cosine`", "`auto`, until it has the peer's quality")
    table(heading, (own for case in CASES if args.only in case[0] for own in compare(args, *case)))
