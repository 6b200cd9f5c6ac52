"""Every entry of a kernel, in each of the four arrangements of outputs."""

import torch
from torch import Tensor

from ntkit.backend.portable import Backend, Progress
from ntkit.errors import NTKValueError
from ntkit.factors.jacobian import Factors
from ntkit.factors.terms import pair_terms, select_output, trace_outputs
from ntkit.kernel.destination import destination
from ntkit.kernel.progress import ProgressOption, reporting

OUTPUTS = ("matrix", "trace", "diagonal", "full")


def dense_shape(outputs: str, left: tuple[int, int], right: tuple[int, int]) -> tuple[int, ...]:
    """`left` and `right` are each (samples, outputs)."""
    (n, a), (m, b) = left, right
    if a != b and outputs in ("trace", "diagonal"):
        raise NTKValueError(
            f"ntk: outputs='{outputs}' pairs outputs one to one, and the sides have {a} and {b}."
        )
    shapes = {
        "matrix": (n * a, m * b),
        "trace": (n, m),
        "diagonal": (n, m, a),
        "full": (n, m, a, b),
    }
    return shapes[outputs]


def assemble(
    left: Factors,
    right: Factors,
    outputs: str,
    dtype: torch.dtype,
    backend: Backend,
    out: object = None,
    progress: ProgressOption = None,
) -> Tensor:
    """The kernel between two sets of factors; exactly symmetric if they are the same object."""
    rows, columns = (left.samples, left.outputs), (right.samples, right.outputs)
    result = destination(out, dense_shape(outputs, rows, columns), dtype, left.device)
    terms, symmetric = pair_terms(left, right), left is right
    with reporting(progress) as report:
        if outputs == "matrix":
            blocks = result.unflatten(1, columns).unflatten(0, rows)
            backend.assemble(terms, blocks, symmetric, report)
        elif outputs == "full":
            backend.assemble(terms, result.permute(0, 2, 1, 3), symmetric, report)
        elif outputs == "trace":
            traced = trace_outputs(terms, left.outputs)
            backend.assemble(traced, result[:, None, :, None], symmetric, report)
        else:
            for a in range(left.outputs):
                part = _part_of(report, a, left.outputs)
                backend.assemble(
                    select_output(terms, a), result[:, None, :, a, None], symmetric, part
                )
    return result


def _part_of(report: Progress, index: int, parts: int) -> Progress:
    return None if report is None else lambda done: report((index + done) / parts)
