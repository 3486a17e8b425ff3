import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedsim.config import Experiment, load_experiment
from fedsim.core.errors import InputError
from fedsim.data import load_data
from fedsim.data.limits import check_size
from fedsim.data.partition import dirichlet

ROOT = Path(__file__).parents[2]
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 6, 4, 3), dtype=np.uint8)
LABELS = np.array([0, 1] * 4)


def load(folder, federation=None, **data):
    settings = {"data": data, "federation": {"clients": 2} if federation is None else federation}
    return load_data(Experiment.model_validate(settings), folder)


def every_image(data):
    rows = [rows for client in data.clients for rows in (client.train, client.held_out)]
    pairs = [pair for part in rows for pair in zip(data.space.decode(part.inputs), part.labels.tolist(), strict=True)]
    return sorted((label, (image * 255).round().byte().permute(1, 2, 0).tolist()) for image, label in pairs)


def write_folder(root, images, **options):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        image.save(root / str(label) / f"{index}.PNG", "PNG", **options)


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def test_every_form_of_the_same_images_gives_their_pixels(tmp_path):
    write_folder(tmp_path / "plain", map(Image.fromarray, PIXELS))
    (tmp_path / "plain/0/Thumbs.db").write_text("x")
    (tmp_path / "plain/0/._0.png").write_text("x")
    write_folder(tmp_path / "alpha", [Image.fromarray(image).convert("RGBA") for image in PIXELS])
    exif = Image.Exif()
    exif[0x0112] = 6
    write_folder(tmp_path / "turned", [Image.fromarray(np.rot90(image)) for image in PIXELS], exif=exif)
    pq.write_table(
        pa.table({"img": [{"bytes": png(p), "path": ""} for p in PIXELS], "label": LABELS}), tmp_path / "i.parquet"
    )
    np.savez(tmp_path / "bytes.npz", x=PIXELS, y=LABELS)
    np.savez(tmp_path / "floats.npz", x=PIXELS.transpose(0, 3, 1, 2) / 255, y=LABELS[:, None].astype(float))
    for source in ("plain", "alpha", "turned", "i.parquet", "bytes.npz", "floats.npz"):
        data = load(tmp_path, source=source)
        assert every_image(data) == sorted(zip(LABELS.tolist(), PIXELS.tolist(), strict=True)), source
        assert data.classes == ["0", "1"]


def test_sixteen_bit_grey_keeps_its_range(tmp_path):
    write_folder(tmp_path / "deep", [Image.fromarray(image[..., 0].astype(np.uint16) * 257) for image in PIXELS])
    assert every_image(load(tmp_path, source="deep")) == sorted(
        zip(LABELS.tolist(), PIXELS[..., :1].tolist(), strict=True)
    )


def test_a_corrupt_image_is_named(tmp_path):
    write_folder(tmp_path / "images", map(Image.fromarray, PIXELS))
    (tmp_path / "images/1/cut.png").write_bytes(png(PIXELS[0])[:60])
    with pytest.raises(InputError, match=r"cut\.png is not a readable image"):
        load(tmp_path, source="images")


def test_site_folders_become_clients(tmp_path):
    for site in ("north", "south"):
        write_folder(tmp_path / "images" / site, map(Image.fromarray, PIXELS))
    assert [client.name for client in load(tmp_path, {}, source="images", site="folder").clients] == ["north", "south"]
    with pytest.raises(InputError, match='site = "folder"'):
        load(tmp_path, source="images")


def test_a_site_holds_its_own_rows_and_never_trains_on_its_decoys(tmp_path):
    rows = [f"{n},{n % 2},site {n // 20 * 9 + 1}" for n in range(40)]
    (tmp_path / "t.csv").write_text("\n".join(["n,y,where", *rows]))
    data = load(tmp_path, {}, source="t.csv", label="y", site="where", numbers=["n"])
    assert [client.name for client in data.clients] == ["site 1", "site 10"]
    for client, own in zip(data.clients, (range(20), range(20, 40)), strict=True):
        numbers = [int(row[0]) for row in data.space.decode(torch.cat([client.train.inputs, client.held_out.inputs]))]
        assert (sorted(numbers), len(client.held_out)) == (list(own), 4)
    with pytest.raises(InputError, match=r"clients is 5, but the data has 2"):
        load(tmp_path, {"clients": 5}, source="t.csv", label="y", site="where", numbers=["n"])


@given(st.integers(1, 20), st.floats(0.001, 100), st.integers(0, 99))
def test_dirichlet_deals_every_row_once_and_starves_no_client(clients, alpha, seed):
    shares = dirichlet(np.arange(60) % 3, clients, alpha, np.random.default_rng(seed))
    assert sorted(np.concatenate(shares)) == list(range(60))
    assert len(shares) == clients
    assert min(map(len, shares)) >= 2


def test_a_smaller_alpha_gives_more_one_sided_clients():
    labels = np.arange(5000) % 10

    def commonest_share(alpha):
        return np.mean(
            [np.bincount(labels[s]).max() / len(s) for s in dirichlet(labels, 10, alpha, np.random.default_rng(0))]
        )

    assert commonest_share(0.05) > 0.5 > 0.2 > commonest_share(100)


@pytest.mark.parametrize(("shape", "kind"), [((8, 5), "table"), ((8, 5, 4), "sequence"), ((8, 5, 4, 2), "array")])
def test_other_arrays_are_standardised(tmp_path, shape, kind):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(-50, 9, shape), y=LABELS)
    data = load(tmp_path, source="a.npz")
    inputs = torch.cat([data.test.inputs, *(client.train.inputs for client in data.clients)])
    assert (data.space.kind, inputs.mean().item(), inputs.std().item()) == (
        kind,
        pytest.approx(0, abs=1e-5),
        pytest.approx(1, abs=0.02),
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS}, "no array 'y'"),
        ({"x": PIXELS, "y": LABELS[:3]}, "one value for each"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "NaN"),
        ({"x": PIXELS, "y": LABELS * 0}, "1 distinct label"),
        ({"x": np.array([{}] * 8), "y": LABELS}, "holds Python objects, which are never loaded"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path, source="a.npz")


def test_too_much_data_is_refused():
    with pytest.raises(InputError, match=r"data\.limit"):
        check_size(100_000, (3, 224, 224))


@pytest.mark.parametrize(("name", "shape", "rows"), [("adult", (108,), 32561), ("cifar10", (3, 32, 32), 10000)])
def test_the_examples_read_the_published_data(name, shape, rows):
    experiment = load_experiment(ROOT / "examples" / f"{name}.toml")
    if not (ROOT / "examples" / experiment.data.source).exists():
        pytest.skip(f"{name} is not beside the project")
    data = load_data(experiment, ROOT / "examples")
    assert (data.space.shape, sum(len(c.train) + len(c.held_out) for c in data.clients)) == (shape, rows)


def test_the_columns_of_two_sites_hold_the_values_of_both(tmp_path):
    for name, start in (("a", 0), ("b", 100)):
        np.savez(tmp_path / f"{name}.npz", x=start + np.arange(120.0).reshape(40, 3), y=np.arange(40) % 2)
    data = load(tmp_path, {}, source=["a.npz", "b.npz"])
    for client in data.clients:
        torch.testing.assert_close(data.space.snap(client.train.inputs), client.train.inputs)
