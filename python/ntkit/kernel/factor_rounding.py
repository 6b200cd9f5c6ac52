"""Measures the rounding of a kernel's factors closely, and a few samples at a time.

`Recipe.jacobian_error` holds a second Jacobian, and keeps a margin for float32 factors that is of
no use once they can be compared with float64 ones. It would be most of the width of a spectrum's
bounds.
"""

import copy
import math
from contextlib import suppress

import torch

from ntkit.errors import NTKError
from ntkit.jacobian.protocol import Jacobian, even_ranges
from ntkit.jacobian.sharded import local_of
from ntkit.kernel.distance import frobenius_distance
from ntkit.kernel.gram import Gram
from ntkit.kernel.sensitivity import Recipe, Recipes
from ntkit.memory import chosen_budget

_CPU_BYTES, _ACCELERATOR_BYTES = 2**26, 2**29  # Of the float64 factors of a few samples.
_SAFETY = 1.5
_DOUBT = 6  # On top of that, for the parameters whose distance is seen through a few probes.
_PLAUSIBLE = 1e4  # In units of ε ‖J‖.


def factor_rounding(gram: Gram, recipe: Recipe | Recipes | None, trace: float) -> float:
    """Estimate the Frobenius norm of ΔJ from above, over all ranks. `trace` is the kernel's.
    Factors with no model to measure them on count as exact."""
    if recipe is None:
        return 0.0
    if isinstance(recipe, Recipes):
        return recipe.combined(gram, _of_member)
    local = local_of(gram.left)
    with gram.left.ranks.together():
        own = _own_rounding(gram.between(local), recipe, trace) if local.samples else 0.0
    return math.hypot(*gram.left.ranks.gather(own))


def _of_member(gram: Gram, recipe: Recipe | None) -> float:
    # Only factors that are held need their trace, and chunks would be evaluated for it.
    is_held = len(gram.left.ranges) == 1
    trace = float(gram.at(torch.float64).diagonal().sum()) if is_held else math.inf
    return factor_rounding(gram, recipe, max(trace, 0.0))


def _own_rounding(gram: Gram, recipe: Recipe, trace: float) -> float:
    jacobian = gram.left
    room = min(_CPU_BYTES if gram.device.type == "cpu" else _ACCELERATOR_BYTES, chosen_budget() / 8)
    step = max(int(room / (8 * jacobian.outputs * jacobian.cost().entry + 1)), 2)
    if len(jacobian.ranges) > 1:  # Chunks have been shown to give what the whole batch does.
        return _in_steps(gram, recipe, step)
    if jacobian.samples > step and recipe.extractor.independent:
        # A model may need its whole batch. A part of it then fails, or gives another Jacobian.
        plausible = _PLAUSIBLE * torch.finfo(jacobian.dtype).eps * math.sqrt(trace)
        with suppress(NTKError):
            if (error := _in_steps(gram, recipe, step)) <= plausible or recipe.treats_rows_alike:
                return error
    return _measured(gram, recipe)


def _in_steps(gram: Gram, recipe: Recipe, step: int) -> float:
    errors, few = [], copy.copy(recipe)
    for span, block in gram.left.blocks():
        for own in even_ranges(block.samples, step):
            few.batch = recipe.batch.slice(slice(span.start + own.start, span.start + own.stop))
            errors.append(_measured(gram.between(block.select(own)), few))
    return math.hypot(*errors)


def _measured(gram: Gram, recipe: Recipe) -> float:
    wide: Jacobian = recipe.widened(gram)
    if wide is gram.left:
        return recipe.jacobian_error(gram)
    return _SAFETY * frobenius_distance(gram.left, wide, gram.backend, _DOUBT)
