"""pandas data frames and series as arguments, recognised without importing pandas."""

from typing import Any

import numpy as np


def numbers(name: str, value: Any) -> Any:
    """Return a frame or a series as an array, and anything else as it is."""
    if not _is_pandas(value):
        return value
    frame = (value.to_frame() if value.ndim == 1 else value).infer_objects()

    def column(i: int) -> str:
        return name if value.ndim == 1 else f"the column {frame.columns[i]!r} of {name}"

    missing = frame.isna().to_numpy(bool)
    for row, i in np.argwhere(missing)[:1]:
        raise ValueError(
            f"{column(i)} has missing values, the first at index {frame.index[row]}; drop those "
            "rows from all the data (dropna), or fill them (fillna)"
        )
    for i, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            raise TypeError(
                f"{column(i)} holds {dtype}, not real numbers; drop it, convert it "
                "(pandas.to_numeric), or encode it (pandas.get_dummies)"
            )
    return value.to_numpy(np.float64)


def check_aligned(**arguments: Any) -> None:
    """Refuse frames of one length whose rows, which are paired by position, differ in label."""
    labelled = [(name, x.index) for name, x in arguments.items() if _is_pandas(x)]
    for name, index in labelled[1:]:
        first, expected = labelled[0]
        if not index.equals(expected):
            raise ValueError(
                f"{first} and {name} have different indexes, so their rows may not belong "
                f"together; pass {name}.loc[{first}.index] to pair them by label, or "
                f"{name}.to_numpy() to pair them by position"
            )


def check_same_order(**arguments: Any) -> None:
    """Refuse two frames that have the same columns, or the same rows, in different orders."""
    (first, x), (second, y) = arguments.items()
    if not (_is_pandas(x) and _is_pandas(y)):
        return
    for what, ours, theirs in zip(("rows", "columns"), x.axes, y.axes, strict=False):
        if not ours.equals(theirs) and set(ours) == set(theirs):
            raise ValueError(
                f"{first} and {second} have their {what} in different orders; pass "
                f"{second}.reindex_like({first}) to pair them by label, or {second}.to_numpy() to "
                "pair them by position"
            )


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")
