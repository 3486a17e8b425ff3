"""Samples as pictures and rows."""

import base64
import io
import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from fedsim.core.observation import Reconstruction
from fedsim.core.spaces import ImageSpace, Space
from fedsim.report.frames import save_csv


def pictures(inputs: Tensor, space: Space, like: Tensor | None = None) -> list[Image.Image]:
    """Images as they are. Other arrays are drawn in the range of the matching sample in `like`, or else their own."""
    if isinstance(space, ImageSpace):
        pixels = space.decode(inputs)
    else:
        low, high = (inputs if like is None else like).flatten(1).aminmax(dim=1, keepdim=True)
        pixels = ((inputs.flatten(1) - low) / (high - low + 1e-12)).clamp(0, 1).view(inputs.shape)
    if pixels.ndim == 4 and pixels.shape[1] == 3:
        pixels = pixels.permute(0, 2, 3, 1)
    else:
        pixels = pixels.reshape(len(pixels), -1, pixels.shape[-1])
    return [Image.fromarray(sample) for sample in (pixels * 255).round().to(torch.uint8).numpy()]


def png_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return data_uri("image/png", buffer)


def save_view(guess: Reconstruction, space: Space, folder: Path) -> Path:
    """Something to look at: a sheet of pictures, or a table for flat samples."""
    if len(space.shape) == 1:
        save_csv(guess, space, folder / "reconstruction.csv")
        return folder / "reconstruction.csv"
    tiles = pictures(guess.inputs, space)
    zoom = max(1, 96 // max(tiles[0].size))
    width, height = (side * zoom for side in tiles[0].size)
    across = min(len(tiles), max(8, math.isqrt(len(tiles))))
    sheet = Image.new("RGB", (across * (width + 4), math.ceil(len(tiles) / across) * (height + 4)), "white")
    for index, tile in enumerate(tiles):
        corner = (index % across * (width + 4) + 2, index // across * (height + 4) + 2)
        sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
    sheet.save(folder / "reconstruction.png")
    return folder / "reconstruction.png"


def data_uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
