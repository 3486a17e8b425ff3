"""Images from class folders and from Parquet."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedsim.config import Data
from fedsim.core.errors import InputError, abridge, reading, suggest, validating
from fedsim.core.files import check_bytes
from fedsim.core.spaces import ImageSpace
from fedsim.data.dataset import CHUNK_VALUES, Loaded, Samples
from fedsim.data.label_sets import stack_labels
from fedsim.data.limits import MAX_ARRAY_BYTES, MAX_PIXELS, check_cells, check_size, subsample
from fedsim.data.masks import MASK_WORDS, are_images_and_masks, pair_files, read_mask

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_DEEP_MODES = ("I", "F")
"""How the modes with more than 8 bits begin."""


@dataclass(frozen=True)
class Picture:
    name: str
    content: Path | bytes | Image.Image
    label: Any
    """The label, or the `Picture` of a mask."""
    site: str | None

    def open(self) -> Image.Image:
        """Open the image, reading its header alone."""
        if isinstance(self.content, Image.Image):
            return self.content.copy()
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(self.content if isinstance(self.content, Path) else io.BytesIO(self.content))
            if image.width * image.height <= MAX_PIXELS:
                return image
            image.close()
        except Image.DecompressionBombError:
            pass
        raise InputError(f"{self.name} has more than the limit of {MAX_PIXELS:,} pixels.")


def load_folders(paths: list[Path], settings: Data) -> Loaded:
    """Load images laid out as ``CLASS/image``, or beside their masks, or in any way if the task reads no labels.

    With ``data.site = "folder"``, all that is in a folder for each site.
    """
    if settings.site not in (None, "folder"):
        raise InputError('For images in SITE/CLASS folders, write data.site = "folder".')
    notes: list[str] = []
    return decode([_list_folder(path, settings, notes) for path in paths], settings, notes)


def _list_folder(root: Path, settings: Data, notes: list[str]) -> list[Picture]:
    by_site = bool(settings.site)
    paths = sorted(root.glob("*/**/*")) + sorted(root.glob("*"))
    parts = {path: path.relative_to(root).parts for path in paths if not path.is_dir()}
    parts = {path: own for path, own in parts.items() if not any(part.startswith((".", "__MACOSX")) for part in own)}
    images = [path for path in parts if path.suffix.lower() in SUFFIXES]
    folders = (path.parent.name for path in images)
    masked = settings.task == "segmentation" or (not settings.task and are_images_and_masks(folders))
    by_class = settings.labelled and not masked
    depth = 1 + by_site + by_class
    images = [path for path in images if len(parts[path]) >= depth]
    layout = "/".join(["SITE"] * by_site + ["CLASS"] * by_class).replace("CLASS", "CLASS" if by_site else "class")
    if not images:
        raise InputError(f"{root} has no images{f' in {layout} folders' * bool(layout)}.")
    if by_class and (deep := next((path for path in images if len(parts[path]) > depth), None)):
        hint = "" if by_site else ' If the folders are SITE/CLASS, set data.site = "folder".'
        raise InputError(f"{deep} lies deeper than its class folder.{hint}")
    if strays := [path.relative_to(root) for path in sorted(parts.keys() - set(images))]:
        where = " in a class folder" * by_class
        notes.append(f"Left out {len(strays)} file(s) that are not images{where}: {abridge(strays)}.")
    labels: dict[Path, Any] = {path: path.parent.name for path in images}
    if masked:
        labels = {path: Picture(str(mask), mask, "", None) for path, mask in pair_files(root, images, settings)}
    return [Picture(str(path), path, label, parts[path][0] if by_site else None) for path, label in labels.items()]


def image_column(path: Path) -> str | None:
    """Return the first column of encoded images: bytes, or a struct with ``bytes`` as Hugging Face stores them."""
    with reading(path, "Parquet"):
        for field in pq.read_schema(path):
            nested = pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
            if nested or pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type):
                return str(field.name)
    return None


def load_parquet_images(paths: list[Path], settings: Data) -> Loaded:
    return decode([_ParquetPictures(path, settings) for path in paths], settings, [])


class _ParquetPictures:
    """The pictures in a Parquet file. Each pass reads them anew, so that they are never all in memory."""

    def __init__(self, path: Path, settings: Data) -> None:
        with reading(path, "Parquet"):
            check_bytes(path, MAX_ARRAY_BYTES)
            names, self._count = pq.read_schema(path).names, pq.read_metadata(path).num_rows
        masks = next((name for name in names if name.casefold() in MASK_WORDS), "mask")
        key = settings.label_key(masks if settings.task == "segmentation" else "label")
        self._path, self._columns = path, (image_column(path), key if settings.labelled else None, settings.site)
        for name in filter(None, self._columns):
            if name not in names:
                raise InputError(f"{path} has no column {name!r}. {suggest(name, names)}")
        if not self._count:
            raise InputError(f"{path} has no rows.")
        check_cells(path, self._count, 2)

    def __len__(self) -> int:
        return int(self._count)

    def __iter__(self) -> Iterator[Picture]:
        image, label, site = self._columns
        wanted = list(dict.fromkeys(filter(None, self._columns)))
        with reading(self._path, "Parquet"), pq.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(256, columns=wanted, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                name, target = f"{self._path}, row {number},", row.get(label, "")
                for key in (label, site):
                    if key and row[key] is None:
                        raise InputError(f"{name} has no {key}.")
                target = Picture(name, _content(target), "", None) if isinstance(target, bytes | dict) else target
                yield Picture(name, _content(row[image]), target, str(row[site]) if site else None)


def _content(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def decode(listings: Sequence[list[Picture] | _ParquetPictures], settings: Data, notes: list[str]) -> Loaded:
    """Decode the pictures in two passes: for their common shape, and for their pixels. Those of 8 bits stay bytes."""

    def kept(files: list[Picture] | _ParquetPictures) -> Iterator[Picture]:
        return compress(files, np.bincount(subsample(len(files), settings.limit)))

    sizes, modes = Counter[tuple[int, int]](), set[str]()
    for size, mode in (_header(file) for files in listings for file in kept(files)):
        sizes[size] += 1
        modes.add(mode)
    height, width = settings.size or sizes.most_common(1)[0][0]
    if resized := sizes.total() - sizes[height, width]:
        notes.append(f"Resized {resized:,} image(s) to {height}×{width}.")
    shape = (1 if modes <= set(_GREY_MODES) else 3, height, width)
    deep, parts = any(mode.startswith(_DEEP_MODES) for mode in modes), []
    check_size(sizes.total(), shape)
    for files in listings:
        pixels = np.empty((min(len(files), settings.limit or len(files)), *shape), np.float32 if deep else np.uint8)
        labels, sites = [], []
        for index, file in enumerate(kept(files)):
            values, peak = _pixels(file, shape)
            pixels[index] = values.astype(np.float32) / peak if deep else values
            labels.append(_mask(file, shape[1:]) if isinstance(file.label, Picture) else file.label)
            sites.append(file.site)
        stacked = np.stack(labels) if isinstance(file.label, Picture) else stack_labels(labels)
        parts.append(Samples(torch.from_numpy(pixels), stacked, None if sites[0] is None else np.array(sites)))
    return normalise(parts, settings, notes)


def _mask(file: Picture, size: tuple[int, int]) -> NDArray[Any]:
    if (own := _header(file.label)[0]) != (image := _header(file)[0]):
        raise InputError(f"The mask {file.label.name} is {own[0]}×{own[1]}, and its image {image[0]}×{image[1]}.")
    try:
        with file.label.open() as opened:
            return read_mask(opened, size)
    except OSError as error:
        raise InputError(f"{file.label.name} is not a readable image ({error}).") from error


def first_size(path: Path) -> tuple[int, int]:
    return _header(Picture(str(path), path, "", None))[0]


def _header(file: Picture) -> tuple[tuple[int, int], str]:
    """Return the image's height and width as it is shown, and its mode."""
    try:
        with file.open() as image:
            tags = Image.Image.getexif(image)  # PNG's own method decodes all the pixels first
            sideways = tags.get(0x0112, 1) in (5, 6, 7, 8)  # EXIF orientation
            return image.size if sideways else (image.height, image.width), image.mode
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{file.name} is not a readable image ({type(error).__name__}).") from error


def _pixels(file: Picture, shape: tuple[int, int, int]) -> tuple[NDArray[Any], int]:
    """Return the image's pixels as channels × height × width, and the value of white."""
    try:
        with file.open() as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(_DEEP_MODES):  # converting these to 8 bits would saturate them
            image, peak = image.convert("F"), 1 if image.mode == "F" else 65535
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image, peak = image.convert("L" if shape[0] == 1 else "RGB"), 255
        values = np.asarray(image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR))
    except Exception as error:
        raise InputError(f"{file.name} is not a readable image ({error}).") from error
    if peak != 255 and not 0 <= values.min() <= values.max() <= peak:
        raise InputError(f"{file.name} has pixels outside 0 to {peak}. Save it with 8 or 16 bits a channel.")
    return np.atleast_3d(values).transpose(2, 0, 1), peak


def normalise(parts: list[Samples], settings: Data, notes: list[str]) -> Loaded:
    """Turn pixels in [0, 1] into inputs, in place, by the settings' mean and deviation, or else the first part's.

    Bytes stay as they are.
    """
    first = parts[0].inputs
    std, mean = torch.std_mean(first, dim=(0, 2, 3)) if first.is_floating_point() else _std_mean_of_bytes(first)
    space = image_space(
        parts[0].inputs.shape[1:],
        settings.mean or [round(value, 4) for value in mean.tolist()],
        settings.std or [round(value, 4) or 1.0 for value in std.tolist()],
    )
    for chunk in (chunk for part in parts if first.is_floating_point() for chunk in part.inputs.split(1024)):
        chunk.copy_(space.encode(chunk))
    return Loaded(parts, space, notes)


def _std_mean_of_bytes(pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each channel's deviation and mean on the scale from 0 to 1, from its histogram."""
    chunks = pixels.split(max(1, CHUNK_VALUES // pixels.shape[1:].numel()))
    counts = torch.zeros(pixels.shape[1], 256, dtype=torch.float64)
    for chunk in chunks:
        counts += torch.stack([channel.flatten().bincount(minlength=256) for channel in chunk.unbind(1)])
    levels, total = (torch.arange(256) / 255).double(), counts.sum(1)
    mean = counts @ levels / total
    return ((counts * (levels - mean[:, None]).square()).sum(1) / (total - 1)).sqrt().float(), mean.float()


def image_space(shape: Sequence[int], mean: Sequence[float], std: Sequence[float]) -> ImageSpace:
    with validating("data: "):
        return ImageSpace.model_validate({"shape": tuple(shape), "mean": mean, "std": std})
