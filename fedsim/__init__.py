"""A federated learning simulator with a built-in adversary.

The names in ``__all__`` are the public Python interface: what a plugin attack receives and returns, and the
client defenses as a Flower mod. Every other module is internal.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Flower reads these when it is imported, and child processes inherit them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

if TYPE_CHECKING:
    from fedsim.clients.mod import defense_mod
    from fedsim.core.observation import Observation, Reconstruction

__all__ = ["Observation", "Reconstruction", "defense_mod"]


def __getattr__(name: str) -> Any:
    """Import torch only once it is needed, so that ``--help`` and config errors come at once."""
    if name in __all__:
        return getattr(
            import_module("fedsim.clients.mod" if name == "defense_mod" else "fedsim.core.observation"), name
        )
    raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
