"""Small data sets of every kind, written as a user would have them."""

import numpy as np

from helpers import digits, patients

WORDS = [
    ["The nurse", "Our doctor", "A visitor", "Her brother", "Nobody", "One porter", "That clerk", "Mrs Li"],
    ["ordered", "refused", "lost", "checked", "mentioned", "copied", "hid", "signed"],
    ["the scan", "two tablets", "his chart", "every invoice", "a <b>form</b>", "some results", "both keys"],
    ["on Monday.", "at noon.", "again!", "last week.", "in Leeds.", "by mistake?"],
]


def sentences(count=160):
    random = np.random.default_rng(0)
    texts = dict.fromkeys(" ".join(random.choice(part) for part in WORDS) for _ in range(count))
    return [(text, "odd" if text.endswith(("!", "?")) else "plain") for text in texts]


def write_text(folder):
    (folder / "notes.tsv").write_text("note\ttone\n" + "".join(f"{text}\t{tone}\n" for text, tone in sentences()))
    return 'data={source="notes.tsv", label="tone", text="note"}', 'model={name="transformer", args={width=64}}'


def write_sequence(folder):
    random = np.random.default_rng(0)
    walks = random.normal(size=(150, 6, 3)).cumsum(1)
    np.savez(folder / "walks.npz", x=walks, y=(walks[:, -1, 0] > 0).astype(int))
    return 'data={source="walks.npz"}', 'model={name="lstm", args={hidden=32}}'


def graphs(count=120):
    """Rings of 6 to 8 nodes with a chord: each graph's types, edges and label."""
    random = np.random.default_rng(0)
    for size in random.integers(6, 9, count):
        edges = [(node, (node + 1) % size) for node in range(size)] + [(0, int(random.integers(2, size - 1)))]
        yield random.integers(0, 4, size), edges + [edge[::-1] for edge in edges], int(size % 2)


def write_graph(folder):
    (folder / "rings").mkdir(exist_ok=True)
    files, start = {"A": [], "graph_indicator": [], "graph_labels": [], "node_labels": []}, 1
    for number, (types, edges, label) in enumerate(graphs(), 1):
        files["A"] += [f"{start + a}, {start + b}" for a, b in edges]
        files["graph_indicator"] += [number] * len(types)
        files["node_labels"] += list(types)
        files["graph_labels"].append(label)
        start += len(types)
    for name, lines in files.items():
        (folder / f"rings/RINGS_{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    return 'data={source="rings"}', 'model={name="gcn", args={hidden=[48, 48]}}'


def write_table(folder):
    patients().to_csv(folder / "patients.csv", index=False)
    return 'data={source="patients.csv", label="outcome"}', "model={args={hidden=[32]}}"


def write_image(folder):
    pixels, labels = digits(600)
    np.savez(folder / "pictures.npz", x=pixels[:150, :, 1:13, 1:13].numpy(), y=labels[:150].numpy() % 2)
    return 'data={source="pictures.npz"}', 'model={name="vit", args={width=48, layers=1, patch=6}}'


WRITERS = {
    "text": write_text,
    "sequence": write_sequence,
    "graph": write_graph,
    "table": write_table,
    "image": write_image,
}


def write_regression(folder):
    write_table(folder)
    return 'data={source="patients.csv", label="age", task="regression"}', "model={args={hidden=[32]}}"


def write_multilabel(folder):
    inputs = np.random.default_rng(0).normal(size=(240, 12))
    np.savez(folder / "findings.npz", x=inputs, y=(inputs[:, :3] > 0.3).astype(int))
    return 'data={source="findings.npz", task="multilabel"}', "model={args={hidden=[32]}}"


def write_segmentation(folder):
    pixels = digits(600)[0][:120, :, 3:11, 3:11].numpy()
    np.savez(folder / "strokes.npz", x=pixels, y=(pixels[:, 0] > pixels.max() / 2).astype(int))
    return 'data={source="strokes.npz", task="segmentation"}', 'model={name="unet", args={widths=[4, 8]}}'


def write_autoencoder(folder):
    write_image(folder)
    return 'data={source="pictures.npz", task="autoencoder"}', "model={args={hidden=[32]}}"


def write_next_token(folder):
    write_text(folder)
    return 'data={source="notes.tsv", task="next_token", text="note"}', 'model={name="transformer", args={width=32}}'


TASKS = {
    "regression": write_regression,
    "multilabel": write_multilabel,
    "segmentation": write_segmentation,
    "autoencoder": write_autoencoder,
    "next_token": write_next_token,
}
