"""The second moments under Gaussian noise when A is normal, as a symmetric matrix is.

A rotation makes such an A block diagonal, with blocks of one or two rows. The noise is the same
in every direction and depends only on the mean and on E‖e‖², so the entries of X and W inside the
blocks follow a recursion of their own. That leaves O(d) unknowns of the d² in `squares`.
"""

import numpy as np
import scipy.linalg

from tts_jax.theory.arguments import Recursion
from tts_jax.theory.cascade import Cascade, Part
from tts_jax.theory.laws import Gaussian
from tts_jax.theory.limits import seconds

# Up to this size the general way is quick, and needs no rotation, which would round.
SMALL = 16


def mode_cascade(run: Recursion) -> tuple[Cascade, np.ndarray] | None:
    """Return what `square_cascade` would, or None if the problem lacks this structure."""
    law, step_size = run.law, run.step_size
    if not isinstance(law, Gaussian) or len(law.A) <= SMALL:
        return None
    run.budget.require("exact moments", seconds(60 * law.size**3), 9 * law.size**2)
    triangle, rotation = scipy.linalg.schur(law.A)
    blocks = np.eye(len(triangle), dtype=bool) | (np.tril(triangle) != 0)
    blocks |= blocks.T
    if np.abs(triangle[~blocks]).max() > 8 * np.finfo(float).eps * np.linalg.norm(triangle):
        return None
    A, rotation = np.pad(triangle * blocks, (1, 0)), scipy.linalg.block_diag(1, rotation)

    kept = np.pad(blocks, (1, 0))
    kept[:, 0] = True
    rows, columns = np.nonzero(kept)
    inner, diagonal = np.flatnonzero(columns), ((rows == columns) & (rows > 0)).astype(float)
    left, right = A.T[np.ix_(rows, rows)], A.T[np.ix_(columns, columns)]
    drift = left * (columns[:, None] == columns)
    # The first column of X stands for its first row too.
    noise = (rotation.T @ law.noise_form @ rotation)[rows, columns] * (
        1 + (rows > 0) * (columns == 0)
    )
    squares = left * right + np.outer(noise, diagonal)
    square_gain = step_size * (step_size * squares - drift - right * (rows[:, None] == rows))
    cross_gain = -step_size * drift[:, inner]

    feeds = {
        (0, 1): np.eye(len(rows))[:, inner] + cross_gain,
        (0, 2): diagonal[:, None],
        (1, 2): 2 * diagonal[inner, None],
    }
    parts = [Part.dense(square_gain), Part.dense(cross_gain[inner]), Part.constant(1)]
    x = run.start @ rotation
    return Cascade(parts, dict(feeds), len(rows)), (x[rows] * x[columns])[None]
