"""A user's Equinox module as a policy."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from tts_jax._arguments import check_instance
from tts_jax._precision import private_copy
from tts_jax.problems.rows import Rows
from tts_jax.problems.sparse import dense_like


class Network(eqx.Module):
    """A module, split into its arrays and the rest. Its floating-point arrays are the first θ."""

    arrays: PyTree
    rest: PyTree = eqx.field(static=True, repr=False)
    takes_index: bool = eqx.field(static=True)

    def __init__(self, module: Any, features: Rows, actions: int):
        check_instance(
            "policy", module, eqx.Module, "eqx.nn.MLP(features, actions, 16, 1, key=key)"
        )
        arrays, self.rest = eqx.partition(module, eqx.is_array)
        self.arrays = jax.tree.map(private_copy, arrays)
        if not jax.tree.leaves(eqx.filter(arrays, eqx.is_inexact_array)):
            raise ValueError("policy has no floating-point arrays to train; make them its fields")
        vector = _outcome(module, jnp.zeros(features.shape[1]))
        self.takes_index = vector != (actions,)
        if self.takes_index and _outcome(module, jnp.int32(0)) != (actions,):
            raise ValueError(
                f"policy must map {features.shape[1]} features, or the index of a state, to "
                f"{actions} logits; given the features it gives {vector!r:.200}"
            )

    def parameters(self, theta: PyTree = None) -> PyTree:
        """Return the first θ. Or return θ from any tree of its arrays, such as `Result.final`."""
        own, structure = jax.tree.flatten(eqx.filter(self.arrays, eqx.is_inexact_array))
        given = own if theta is None else jax.tree.leaves(eqx.filter(theta, eqx.is_inexact_array))
        shapes, wanted = [x.shape for x in given], [x.shape for x in own]
        if shapes != wanted:
            raise ValueError(f"theta has arrays of shapes {shapes}; the policy's are {wanted}")
        return jax.tree.unflatten(structure, [jnp.asarray(x, float) for x in given])

    def logits(self, theta: PyTree, features: Rows, state: Array) -> Array:
        arrays = jax.tree.map(jnp.asarray, self.arrays)
        module = eqx.combine(self.parameters(theta), arrays, self.rest)
        if self.takes_index:
            return module(state)
        return module(dense_like(jnp.zeros(features.shape[1]), features[state]))


def _outcome(module: Any, argument: Array) -> Any:
    """Return the shape of a call's result, or the error that it raises."""
    try:
        return getattr(eqx.filter_eval_shape(module, argument), "shape", "no array")
    except Exception as error:
        return error
