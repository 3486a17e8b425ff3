"""Speed and strength against the peer, in one run. The peer gets the labels and its best prior weight; we get neither.

python benchmarks/against_peer.py DATA [--seeds 1 2 3] [--peer-seconds 30] [--only MODEL]
"""

import statistics

import peer
from common import arguments, batch, measure, model, observe, table
from fedsim.attacks import build_attack

CASES = [  # model, batch, our share of the peer's time, the peer's prior weights to choose from
    ("mlp512", 16, 1 / 10, (0.002, 0.0002, 0.00002)),
    ("cnn", 4, 1 / 3, (0.2, 0.02, 0.002)),
    ("resnet18", 1, 1, (0.2, 0.02, 0.002)),
]


def compare(args, name, size, share, weights):
    """The peer tries every weight on the first seed, and keeps the one that the truth says is best."""
    theirs, ours, steps = [], [], None
    for seed in args.seeds:
        inputs, labels = batch(args.data, size, seed)
        seen = observe(model(args.data, name, seed), inputs, labels)
        steps = steps or round(args.peer_seconds / peer.step_seconds(seen, inputs, labels))
        tries = {tv: peer.attack(seen, inputs, labels, steps=steps, tv=tv, seed=seed) for tv in weights}
        weights = [max(tries, key=lambda tv: tries[tv].psnr)]
        theirs.append(tries[weights[0]])
        ours.append(
            measure(build_attack("cosine", {"seconds": 0.95 * share * theirs[-1].seconds}), seen, inputs, labels)
        )
    ratio = statistics.median(a.seconds / b.seconds for a, b in zip(ours, theirs, strict=True))
    psnrs = [statistics.median(outcome.psnr for outcome in side) for side in (theirs, ours)]
    seconds = statistics.median(outcome.seconds for outcome in theirs)
    return (
        f"{name}, B = {size}",
        f"{steps}, {weights[0]}",
        f"{seconds:.0f} s",
        *(f"{p:.1f} dB" for p in psnrs),
        f"{ratio:.2f}",
    )


if __name__ == "__main__":
    args = arguments(__doc__, seeds=3, peer_seconds=30.0, only="")
    heading = ("Case", "Peer's steps, weight", "Peer's time", "Peer", "`cosine`", "Our time / peer's")
    table(heading, (compare(args, *case) for case in CASES if args.only in case[0]))
