"""Keep the names of a sweep's axes from colliding with xarray's keywords, or with statistics.

xarray's `sel` has the options `method` and `tolerance`, so its `sel(method="td")` selects nothing,
and raises nothing. Data with an axis of such a name get a subclass whose `sel` reads it as the
axis. All other data are plain xarray.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import xarray as xr

# The values of xarray's own `method`, which its `tolerance` needs.
FILL_METHODS = ("nearest", "pad", "ffill", "backfill", "bfill")
KEYWORDS = {"method", "tolerance"}
PREFIX = "axes."


def dataset(variables: dict[str, xr.DataArray], reserved: Collection[str] = ()) -> xr.Dataset:
    """Gather statistics. An axis named like one of them, or in `reserved`, gets the `PREFIX`."""
    taken = {*variables, *reserved}
    renamed = {
        name: x.rename({axis: f"{PREFIX}{axis}" for axis in x.dims if axis in taken})
        for name, x in variables.items()
    }
    return selectable(xr.Dataset(renamed))


def axis_name(dimension: Any) -> str:
    return str(dimension).removeprefix(PREFIX)


def selectable(value: Any) -> Any:
    """Give xarray data the class that their axes call for. Anything else is returned as it is."""
    for plain, own in ((xr.DataArray, DataArray), (xr.Dataset, Dataset)):
        if type(value) in (plain, own):
            kind = plain if KEYWORDS.isdisjoint(value.dims) else own
            if type(value) is not kind:
                value = plain.copy(value, deep=False)
                value.__class__ = kind
    return value


class _Selecting:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Many methods build a plain DataArray or Dataset, whatever the class of their own.
        for name in [*(x for x in dir(cls) if x[0] != "_"), "__getitem__", "__array_ufunc__"]:
            if inspect.isfunction(method := inspect.getattr_static(cls, name, None)):
                setattr(cls, name, _returning_selectable(method))

    def sel(self: Any, indexers: Any = None, **options: Any) -> Any:
        """Select by label, as xarray does, also along an axis named `method` or `tolerance`."""
        method = options.get("method")
        fills = isinstance(method, str) and method in FILL_METHODS
        if fills and "method" in self.dims:
            fills = method not in self["method"].values
        axes = [] if fills else KEYWORDS.intersection(self.dims)
        labels = {axis: options.pop(axis) for axis in axes if options.get(axis) is not None}
        sel = super().sel  # type: ignore[misc]
        return sel(labels).sel(indexers, **options) if labels else sel(indexers, **options)


def _returning_selectable(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        return selectable(method(*arguments, **options))

    return call


class DataArray(_Selecting, xr.DataArray):  # type: ignore[misc]
    __slots__ = ()


class Dataset(_Selecting, xr.Dataset):  # type: ignore[misc]
    __slots__ = ()
