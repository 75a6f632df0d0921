"""The optional dependencies that a study may name."""

import importlib
from types import ModuleType

# The extra that installs each module.
EXTRAS = {
    "gymnasium": "gymnasium",
    "dask": "dask",
    "dask.distributed": "dask",
    "distributed": "dask",
}


def import_extra(module: str) -> ModuleType:
    extra = EXTRAS[module]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{module} cannot be imported ({str(error).splitlines()[0]}); it comes with the extra "
            f'"{extra}" of tts_jax, so in a clone run: pip install ".[{extra}]"'
        ) from error
