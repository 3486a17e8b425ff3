"""What every table of the experiment file shares."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from fedsim.core.errors import suggest


def _device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise ValueError(f"expected auto, cpu, cuda or cuda:N, not {name!r}")
    return name


DeviceName = Annotated[str, AfterValidator(_device_name)]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return values


class Named(BaseModel):
    """An attack or a defense: its name, with its constructor's settings beside it."""

    model_config = ConfigDict(frozen=True, extra="allow")
    name: str

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.name}({settings})" if settings else self.name


Component = Annotated[Named, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)]
