"""The calls that a study file describes. Each is made once for the axes on which it depends."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tts_jax.studies.mistakes import blamed_on
from tts_jax.tuning.choice import tune

# The position along each axis.
Point = Mapping[str, int]
# What stands in for `tune`. It takes the problem and the options by name.
Tuner = Callable[..., Any]


class Recipe:
    """A value that has yet to be built."""

    def __init__(self, parts: Iterable[Any], axes: Iterable[str] = (), tunes: bool = False):
        recipes = [part for part in parts if isinstance(part, Recipe)]
        self.axes: list[str] = sorted({*axes, *(axis for part in recipes for axis in part.axes)})
        self.tunes: bool = tunes or any(part.tunes for part in recipes)

    def build(self, point: Point, tuner: Tuner) -> Any:
        raise NotImplementedError


class Pick(Recipe):
    """The value of an axis."""

    def __init__(self, axis: str, values: list[Any]):
        super().__init__(values, [axis])
        self._axis, self._values = axis, values

    def build(self, point: Point, tuner: Tuner) -> Any:
        return build(self._values[point[self._axis]], point, tuner)


class Call(Recipe):
    """A call of a function or, for None, of the tuner."""

    def __init__(self, place: str, function: Callable[..., Any] | None, arguments: dict[str, Any]):
        super().__init__(arguments.values(), tunes=function is None)
        self._place, self._function, self._arguments = place, function, arguments
        self._built: dict[tuple[Any, ...], Any] = {}

    def build(self, point: Point, tuner: Tuner) -> Any:
        key = (self.tunes and tuner, *(point[axis] for axis in self.axes))
        if key not in self._built:
            arguments = {name: build(x, point, tuner) for name, x in self._arguments.items()}
            with blamed_on(self._place):
                self._built[key] = (self._function or tuner)(**arguments)
        return self._built[key]


def build(value: Any, point: Point | None = None, tuner: Tuner = tune) -> Any:
    return value.build(point or {}, tuner) if isinstance(value, Recipe) else value
