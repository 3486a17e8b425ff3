"""`auto` on tables, text, sequences, graphs, a Vision Transformer and split learning. Each attack has one core.

python benchmarks/beyond_images.py DATA [--only tables,text] [--titles REGEX] [--plot docs/split.png]
"""

import dataclasses
import itertools
import re
from statistics import fmean

import torch
from matplotlib.figure import Figure

from common import arguments, table, workers
from fedsim.core.columns import Category
from fedsim.core.spaces import ArraySpace
from fedsim.kinds import kind_of
from samples import at_the_cut, case

MLP = {"args": {"hidden": [100, 100]}}
GPT2 = {"name": "hf:openai-community/gpt2", "freeze": ["*.wte", "*.wpe"]}
BERT = {"name": "hf:google-bert/bert-base-uncased", "freeze": ["*.embeddings"]}
TRAINED = {"steps": 300}


def named(name, **args):
    return {"name": name, "args": args}


CASES = {
    "tables": ("adult", "Cells right, %", "Categories right, %", [
        *((f"100-100 MLP, B = {size}", MLP, size, {}) for size in (8, 32, 128)),
        ("B = 32, no schema", MLP, 32, {"schema": False}),
        ("B = 32, trained", MLP, 32, TRAINED),
        ("B = 8, noise at 10 dB SNR", MLP, 8, {"snr": 10}),
        ("B = 16, 90% pruned", MLP, 16, {"keep": 0.1}),
        ("B = 16, quantised to 4 bits", MLP, 16, {"bits": 4}),
        *((f"Logistic regression, B = {size}", named("mlp", hidden=[]), size, {}) for size in (1, 4)),
    ]),
    "text": ("cola", "ROUGE-1", "ROUGE-2", [
        *((f"`transformer`, B = {size}", named("transformer"), size, {}) for size in (1, 8)),
        ("`transformer`, B = 4, noise at 20 dB SNR", named("transformer"), 4, {"snr": 20}),
        *((f"GPT-2, B = {size}", GPT2, size, {}) for size in (1, 8, 32)),
        ("GPT-2, B = 8, the library's last layer", GPT2 | {"args": {"initializer_range": 0.02}}, 8, {}),
        *((f"GPT-2, B = 4, noise at {snr} dB SNR", GPT2, 4, {"snr": snr}) for snr in (40, 20)),
        ("GPT-2, LoRA of rank 256, B = 8", named(GPT2["name"], lora=256), 8, {}),
        ("GPT-2, LoRA of rank 16, B = 1", named(GPT2["name"], lora=16), 1, {}),
        *((f"BERT, B = {size}", BERT, size, {}) for size in (1, 4)),
    ]),
    "sequences": ("vowels", "Relative error, %", "Labels right, %", [
        *((f"{name.upper()}, B = {size}", named(name), size, {}) for name in ("lstm", "gru") for size in (1, 4)),
        ("LSTM, B = 1, trained", named("lstm"), 1, TRAINED),
    ]),
    "graphs": ("enzymes", "Edge AUC, %", "Node types right, %", [("GCN, B = 1", named("gcn"), 1, {})]),
    "vit": ("cifar10", "PSNR, dB", "Labels right, %", [(f"B = {size}", named("vit"), size, {}) for size in (1, 4)]),
    "split": ("cifar10", "PSNR, dB", "SSIM, %", [
        *((f"cnn, {cut} block(s), weights known", named("cnn"), 4, {"cut": cut}) for cut in (1, 2, 3)),
        *((f"cnn, {n} block(s), weights unknown", named("cnn"), 4, {"cut": n, "known": False}) for n in (1, 2, 3)),
    ]),
}  # fmt: skip


def measure(folder, kind, model, size, options, seed):
    options = dict(options)
    schema, cut, known = options.pop("schema", True), options.pop("cut", None), options.pop("known", True)
    made = case(folder, CASES[kind][0], model, size, seed, **options)
    made = at_the_cut(made, cut, knows_front=known) if cut else made
    space = made.space
    if not schema:
        made.observation = dataclasses.replace(made.observation, space=ArraySpace(shape=space.shape))
    score = made.attacked()
    second = {"text": score.rouge2, "graphs": 100 * (score.node_types or 0), "split": 100 * (score.ssim or 0)}
    if kind == "text":  # a text with no guess scores nothing
        share = len(made.scored.rows) / size
        score.quality, second[kind] = score.quality * share, score.rouge2 * share
    if kind == "tables":
        cells = kind_of(space).cells(made.scored.pairs.guess, made.scored.pairs.truth).float()
        second[kind] = 100 * cells[:, torch.tensor([isinstance(c, Category) for c in space.columns])].mean().item()
    return (
        score.quality,
        second.get(kind, 100 * score.labels_right),
        score.decoy_quality,
        score.recovered / size,
        made.seconds,
    )


def rows(pool, settings, kind, means):
    cases = [own for own in CASES[kind][3] if re.search(settings.titles, own[0])]
    jobs = [[pool.submit(measure, settings.data, kind, *own, seed) for seed in settings.seeds] for _, *own in cases]
    for (title, *_), futures in zip(cases, jobs, strict=True):
        quality, second, decoys, recovered, seconds = zip(*(future.result() for future in futures), strict=True)
        means[title], worst = (fmean(quality), fmean(decoys)), (max if kind == "sequences" else min)(quality)
        figures = f"{fmean(quality):.1f} ({worst:.1f})", f"{fmean(second):.1f}", f"{fmean(decoys):.1f}"
        yield title, *figures, f"{fmean(recovered):.0%}", f"{fmean(seconds):.0f} s"


def plot(means, path):
    figure = Figure(figsize=(5.5, 3), layout="constrained")
    axes = figure.subplots()
    for state, (side, style) in itertools.product(("known", "unknown"), enumerate(("o-", ":"))):
        values = [means[f"cnn, {cut} block(s), weights {state}"][side] for cut in (1, 2, 3)]
        axes.plot(
            (1, 2, 3), values, style, color=f"C{int(state == 'unknown')}", label=f"weights {state}{', decoys' * side}"
        )
    axes.set(xlabel="Blocks on the client", ylabel="PSNR, dB", xticks=(1, 2, 3))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    settings, means = arguments(__doc__, 3, only=",".join(CASES), titles="", plot=""), {}
    with workers() as pool:
        for kind in settings.only.split(","):
            heading = [kind.capitalize(), f"{CASES[kind][1]} (worst)", CASES[kind][2], "Decoys", "Recovered", "Time"]
            table(heading, rows(pool, settings, kind, means))
            print()
    if settings.plot:
        plot(means, settings.plot)
