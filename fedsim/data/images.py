"""Images from class folders and from Parquet."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import ValidationError

from fedsim.config import Data
from fedsim.core.errors import InputError, abridge, explain, reading, suggest
from fedsim.core.spaces import ImageSpace
from fedsim.data.dataset import Loaded, Samples
from fedsim.data.limits import check_size, subsample

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")


@dataclass(frozen=True)
class _File:
    name: str
    content: Path | bytes
    label: str
    site: str | None

    def open(self) -> Image.Image:
        return Image.open(self.content if isinstance(self.content, Path) else io.BytesIO(self.content))


def load_folders(paths: list[Path], settings: Data) -> Loaded:
    """``CLASS/image``, or ``SITE/CLASS/image`` with ``data.site = "folder"``."""
    if settings.site not in (None, "folder"):
        raise InputError('For images in SITE/CLASS folders, write data.site = "folder".')
    notes: list[str] = []
    return _decode([_list_folder(path, bool(settings.site), notes) for path in paths], settings, notes)


def _list_folder(root: Path, by_site: bool, notes: list[str]) -> list[_File]:
    depth = 3 if by_site else 2
    files, strays = [], []
    for path in sorted(root.glob("*/**/*")) + sorted(root.glob("*")):
        parts = path.relative_to(root).parts
        if path.is_dir() or any(part.startswith((".", "__MACOSX")) for part in parts):
            continue
        if path.suffix.lower() not in SUFFIXES or len(parts) < depth:
            strays.append(path.relative_to(root))
        elif len(parts) > depth:
            hint = "" if by_site else ' If the folders are SITE/CLASS, set data.site = "folder".'
            raise InputError(f"{path} lies deeper than its class folder.{hint}")
        else:
            files.append(_File(str(path), path, parts[-2], parts[0] if by_site else None))
    if not files:
        raise InputError(f"{root} has no images in {'SITE/CLASS' if by_site else 'class'} folders.")
    if strays:
        notes.append(f"Left out {len(strays)} file(s) that are not images in a class folder: {abridge(strays)}.")
    return files


def image_column(path: Path) -> str | None:
    """The first column of encoded images: bytes, or a struct with ``bytes`` as Hugging Face stores them."""
    with reading(path, "Parquet"):
        for field in pq.read_schema(path):
            nested = pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
            if nested or pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type):
                return str(field.name)
    return None


def load_parquet_images(paths: list[Path], settings: Data) -> Loaded:
    return _decode([_list_parquet(path, settings) for path in paths], settings, [])


def _list_parquet(path: Path, settings: Data) -> list[_File]:
    with reading(path, "Parquet"):
        table = pq.read_table(path)

    def text(name: str) -> list[str]:
        if name not in table.column_names:
            raise InputError(f"{path} has no column {name!r}. {suggest(name, table.column_names)}")
        if table[name].null_count:
            raise InputError(f"{path}: {table[name].null_count} row(s) have no {name}.")
        return [str(value) for value in table[name].to_pylist()]

    labels = text(settings.label or "label")
    if not labels:
        raise InputError(f"{path} has no rows.")
    sites: Sequence[str | None] = text(settings.site) if settings.site else [None] * len(labels)
    cells = [cell["bytes"] if isinstance(cell, dict) else cell for cell in table[image_column(path)].to_pylist()]
    rows = enumerate(zip(cells, labels, sites, strict=True), 1)
    return [_File(f"{path}, row {row},", cell or b"", label, site) for row, (cell, label, site) in rows]


def _decode(listings: list[list[_File]], settings: Data, notes: list[str]) -> Loaded:
    listings = [[files[i] for i in subsample(len(files), settings.limit)] for files in listings]
    headers = [_header(file) for file in listings[0]]
    sizes = Counter(size for size, _ in headers)
    height, width = settings.size or sizes.most_common(1)[0][0]
    if resized := len(headers) - sizes[height, width]:
        notes.append(f"Resized {resized:,} image(s) to {height}×{width}.")
    shape = (1 if all(grey for _, grey in headers) else 3, height, width)
    parts = []
    for files in listings:
        check_size(len(files), shape)
        pixels = np.empty((len(files), *shape), dtype=np.float32)
        for index, file in enumerate(files):
            pixels[index] = _pixels(file, shape)
        sites = None if files[0].site is None else np.array([file.site for file in files])
        parts.append(Samples(torch.from_numpy(pixels), np.array([file.label for file in files]), sites))
    return normalise(parts, settings, notes)


def _header(file: _File) -> tuple[tuple[int, int], bool]:
    """Height and width as the picture is shown, and whether it is grey."""
    try:
        with file.open() as image:
            sideways = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)  # EXIF orientation
            return image.size if sideways else (image.height, image.width), image.mode in _GREY_MODES
    except Exception as error:
        raise InputError(f"{file.name} is not a readable image ({type(error).__name__}).") from error


def _pixels(file: _File, shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """Channels × height × width, in [0, 1]."""
    try:
        with file.open() as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # converting these to 8 bits would saturate them
            image, peak = image.convert("F"), 1 if image.mode == "F" else 65535
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image, peak = image.convert("L" if shape[0] == 1 else "RGB"), 255
        values = np.asarray(image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR), dtype=np.float32) / peak
    except Exception as error:
        raise InputError(f"{file.name} is not a readable image ({error}).") from error
    if not 0 <= values.min() <= values.max() <= 1:
        raise InputError(f"{file.name} has pixels outside 0 to {peak}. Save it with 8 or 16 bits a channel.")
    return np.atleast_3d(values).transpose(2, 0, 1).astype(np.float32, copy=False)


def normalise(parts: list[Samples], settings: Data, notes: list[str]) -> Loaded:
    """From pixels in [0, 1] to inputs, by the source's own mean and deviation unless the settings give them."""
    _, channels, height, width = parts[0].inputs.shape
    std, mean = torch.std_mean(parts[0].inputs, dim=(0, 2, 3))
    try:
        space = ImageSpace(
            shape=(channels, height, width),
            mean=tuple(settings.mean or [round(value, 4) for value in mean.tolist()]),
            std=tuple(settings.std or [round(value, 4) or 1.0 for value in std.tolist()]),
        )
    except ValidationError as error:
        raise InputError(f"data: {explain(error)}") from error
    return Loaded([Samples(space.encode(part.inputs), part.labels, part.sites) for part in parts], space, notes)
