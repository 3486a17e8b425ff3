"""Pretrained language models on sentences from CoLA: reconstruction by `auto`, and membership. See docs/beyond.md.

python benchmarks/language.py DATA [--seeds 1 2 3] [--only all,lora,members,classifier]
"""

import copy
import functools
import json
import time
from pathlib import Path
from statistics import fmean

import torch
from members import percent, rates, shuffled

from common import arguments, table
from fedsim.attacks.inference.members import ListAttack
from fedsim.clients.training import local_update, plan_batches
from fedsim.config import Experiment, Federation
from fedsim.core.frozen import changing_state
from fedsim.core.observation import Observation, UpdateMetadata
from fedsim.core.seeds import derive, generator, seeded
from fedsim.core.tensors import separate
from fedsim.core.transcript import Transcript
from fedsim.data import load_data
from fedsim.experiment.spec.public import Overrides, PublicSpec
from samples import DATA, Case

DISTILGPT2, GPT2 = "hf:distilbert/distilgpt2", "hf:openai-community/gpt2"
FROZEN = ["*.wte", "*.wpe"]
STOCK = {"library_defaults": True}
TEXTS = {
    "all": ("distilgpt2, next token, all weights, B = 8", {"name": DISTILGPT2}, 8),
    "all-dropout": ("The same with `library_defaults`", {"name": DISTILGPT2, "args": STOCK}, 8),
    "lora": ("distilgpt2, next token, LoRA of rank 8, B = 1", {"name": DISTILGPT2, "args": {"lora": 8}}, 1),
    "lora-dropout": ("The same with `library_defaults`", {"name": DISTILGPT2, "args": STOCK | {"lora": 8}}, 1),
    "classifier": (
        "GPT-2 classifier, the library's last layer, B = 8",
        {"name": GPT2, "freeze": FROZEN, "args": STOCK | {"dropout": False}},
        8,
    ),
    "classifier-dropout": ("The same with `library_defaults`", {"name": GPT2, "freeze": FROZEN, "args": STOCK}, 8),
}
ADAPTED = {"name": DISTILGPT2, "args": STOCK | {"lora": 32}}
TRAINING = Federation(rounds=3, batch_size=16, optimizer="adamw", lr=2e-4, weight_decay=0.01)
SECONDS = 180.0
"""What `init` gives an attack on such a model. Under dropout, eight sentences would take over twelve minutes."""
CLIENTS, ROWS, OUTSIDERS = 2, 160, 200


@functools.lru_cache(1)
def _setup(folder, model):
    model = json.loads(model)
    data = DATA["cola"] | ({"task": "next_token"} if model["name"] == DISTILGPT2 else {})
    experiment = Experiment.model_validate({"data": data, "model": model, "federation": {"clients": 1}})
    loaded = load_data(experiment, Path(folder))
    return PublicSpec.of(experiment, Path(folder), loaded.space, [1], Overrides()), loaded.clients[0]


def start(folder, model, seed):
    """The experiment, its first model, the training texts in random order, and the decoys."""
    spec, client = _setup(folder, json.dumps(model))
    order = torch.randperm(len(client.train), generator=generator(seed, "batches"))
    return spec, spec.build(seed)[0], client.train[order], client.decoys


def gradient(folder, model, size, seed):
    spec, net, rows, decoys = start(folder, model, seed)
    truth, trained = rows[:size], {key: value for key, value in net.named_parameters() if value.requires_grad}
    with seeded(seed, "dropout"):
        parts = torch.autograd.grad(spec.task.loss(net(truth.inputs), truth.labels), list(trained.values()))
    update, protocol = dict(zip(trained, parts, strict=True)), UpdateMetadata(samples=size)
    return Case(Observation(model=net, update=update, space=spec.space, protocol=protocol), truth, decoys[:500])


def reconstruction(args, name):
    (title, model, size), figures = TEXTS[name], []
    for seed in args.seeds:
        case, begun = gradient(args.data, model, size, seed), time.process_time()
        score = case.attacked(seconds=SECONDS)
        share = len(case.scored.rows) / size  # a text with no guess scores nothing
        figures.append((score.quality * share, score.rouge2 * share, score.decoy_quality, time.process_time() - begun))
    *scores, seconds = zip(*figures, strict=True)
    return title, *(", ".join(f"{value:.0f}" for value in own) for own in scores), f"{fmean(seconds):.0f} s"


def federation(folder, seed):
    """The first client's transcript under FedAvg, its texts, and as many others as are `OUTSIDERS`."""
    spec, net, rows, decoys = start(folder, ADAPTED, seed)
    held, scratch, seen = [rows[n * ROWS : (n + 1) * ROWS] for n in range(CLIENTS)], copy.deepcopy(net), []
    for number in range(1, TRAINING.rounds + 1):
        weights, updates = separate(changing_state(net)), []
        for client, own in enumerate(held if number < TRAINING.rounds else held[:1]):  # nobody sees the last model
            plan = plan_batches(ROWS, TRAINING, secret := derive(seed, "client", client), number)
            with seeded(secret, "training", number):
                batches = ((own.inputs[batch], own.labels[batch]) for batch in plan)
                updates.append(separate(local_update(scratch, weights, batches, TRAINING, spec.task.loss)))
        told = {"samples": ROWS, "steps": len(plan), "epochs": 1, "batch_size": TRAINING.batch_size, "effects": ()}
        protocol = UpdateMetadata(sends="difference", **told, **TRAINING.optimizing())
        seen.append(Observation(model=net, update=updates[0], space=spec.space, protocol=protocol))
        net = copy.deepcopy(net)
        mean = {key: weights[key] + sum(own[key] for own in updates) / len(updates) for key in updates[0]}
        net.load_state_dict(mean, strict=False)
    return Transcript.of(*seen), held[0], decoys[:OUTSIDERS]


def membership(args):
    figures = []
    for seed in args.seeds:
        transcript, *sides = federation(args.data, seed)
        (candidates, members), begun = shuffled(*sides, seed), time.process_time()
        scores = ListAttack().run(transcript, candidates.inputs, candidates.labels).scores
        figures.append((*rates(scores[members], scores[~members]), time.process_time() - begun))
    *shares, seconds = zip(*figures, strict=True)
    title = "distilgpt2, `library_defaults`, LoRA of rank 32, AdamW, 160 texts in ten steps, three rounds"
    return title, *map(percent, shares), f"{fmean(seconds):.0f} s"


if __name__ == "__main__":
    args = arguments(__doc__, 3, only=",".join([*TEXTS, "members"]))
    torch.set_num_threads(1)
    chosen = args.only.split(",")
    if texts := [name for name in chosen if name in TEXTS]:
        table(["Case", "ROUGE-1", "ROUGE-2", "Decoys", "Time"], (reconstruction(args, name) for name in texts))
    if "members" in chosen:
        table(["Case", "Members found, %", "Outsiders accused, %", "Time"], [membership(args)])
