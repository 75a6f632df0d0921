"""Step sizes: a number, a `PowerLaw`, or any function of the step, such as an optax schedule."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tts_jax._arguments import is_traced, magnitude

StepSize = ArrayLike | Callable[[Any], ArrayLike]


class PowerLaw(eqx.Module):
    """The step size scale / (k + offset)^exponent, for k = 0, 1, 2, …

    >>> float(PowerLaw(2, 1, offset=4)(0))
    0.5
    """

    scale: ArrayLike
    exponent: ArrayLike
    offset: ArrayLike

    def __init__(self, scale: ArrayLike, exponent: ArrayLike, offset: ArrayLike = 1):
        self.scale = _number("scale", scale)
        self.exponent = _number("exponent", exponent)
        self.offset = _number("offset", offset, allow_zero=False)

    def __call__(self, k: Any) -> Any:
        # The leaves are floats, so an integer k is never raised to a negative power.
        return self.scale * (k + self.offset) ** (0 - self.exponent)

    def __repr__(self) -> str:
        return f"PowerLaw({self.scale}, {self.exponent}, offset={self.offset})"


def as_step_size(name: str, step_size: StepSize) -> StepSize:
    """Check a constructor's argument. Numbers become array leaves, which never recompile."""
    if not callable(step_size):
        return _number(name, step_size)
    if type(step_size) is not PowerLaw:
        try:
            shape = jax.eval_shape(lambda k: step_size_at(step_size, k), 0.0).shape
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{name} cannot be compiled; write it with jax.numpy, such as jnp.sqrt for "
                "np.sqrt and jnp.where for `if`"
            ) from error
        if shape:
            raise ValueError(f"{name} returns shape {shape}; it must return one number")
    return step_size


def step_size_at(step_size: StepSize, k: ArrayLike) -> Array:
    # A float k, since schedules overflow or truncate on integers.
    return jnp.asarray(
        step_size(jnp.asarray(k, float)) if callable(step_size) else step_size, float
    )


def check_step_size(name: str, step_size: StepSize, steps: np.ndarray) -> None:
    """Refuse a step size that is negative or not finite at any of these steps."""
    if not callable(step_size):
        values = np.asarray([step_size])
    elif type(step_size) is PowerLaw:
        with np.errstate(all="ignore"):
            values = step_size(steps)
    else:
        values = np.asarray(jax.vmap(lambda k: step_size_at(step_size, k))(steps))
    for i in np.flatnonzero(~((values >= 0) & (values < np.inf))):
        magnitude(f"{name}({steps[i]})", values[i])


def _number(name: str, value: ArrayLike, allow_zero: bool = True) -> ArrayLike:
    if is_traced(value):
        return jnp.asarray(value, float)
    return magnitude(name, value, allow_zero=allow_zero)
