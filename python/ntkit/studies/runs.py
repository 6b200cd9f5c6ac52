"""Holds what the studies share: their result, and a loop over runs that can be resumed."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ntkit import __version__
from ntkit.arrays import real_entries
from ntkit.errors import NTKTypeError, NTKValueError, plural, require_count, require_number
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers.floor import Estimate
from ntkit.solvers.printing import described
from ntkit.studies.descent import trainable

Row: TypeAlias = dict[str, Any]
Cache: TypeAlias = MutableMapping[str, list[Row]] | None
Device: TypeAlias = torch.device | str | None


class Fit(NamedTuple):
    """Holds a network that was constructed, not trained, to give y at x.

    Attributes:
        network: The module of twice the width, which computes (f(θ + εδ) − f(θ)) / ε.
        x, y: The points and their labels.
        epsilon: The ε that it was built with.
        residual: ‖network(x) − y‖ / ‖y‖.
    """

    network: nn.Module
    x: Tensor
    y: Tensor
    epsilon: float
    residual: float

    def __repr__(self) -> str:
        return described(self, *self._fields, network=f"<{type(self.network).__name__}>")


@dataclass(frozen=True)
class Study:
    """Holds a study's results: its settings, a row for each run, and a summary of them.

    All but `fit` is plain numbers and text. NaN stands for what could not be measured.

    Attributes:
        name: The study's name, such as "scaling".
        settings: Its arguments, with the defaults filled in.
        runs: A list of rows, each a dict, which `pandas.DataFrame` takes as it is. docs/studies.md
            describes the columns.
        summary: The findings, in a dict whose keys each study's own help describes.
        notes: Sentences on what a reader must know of these results, such as runs left out.
        fit: The network that `memorization` constructs, with its data. Other studies have None.

    >>> from ntkit import studies
    >>> studies.scaling(samples=[8, 16], input_dim=20, widths=[20], seeds=1)
    Study(name='scaling', runs=<4 rows>, summary=<keys: exponents, lines, predictions>, notes=[])
    """

    name: str
    settings: dict[str, Any]
    runs: list[Row]
    summary: dict[str, Any]
    notes: list[str]
    fit: Fit | None = None

    def __repr__(self) -> str:
        runs, summary = f"<{plural(len(self.runs), 'row')}>", f"<keys: {', '.join(self.summary)}>"
        return described(self, "name", "runs", "summary", "notes", runs=runs, summary=summary)


class Case(NamedTuple):
    network: nn.Module
    x: Tensor
    y: Tensor | None = None


def sweep(
    name: str,
    axes: Mapping[str, Sequence[Any]],
    prepare: Callable[..., Case],
    measure: Callable[..., list[Row]],
    method: object,
    cache: Cache,
    progress: ProgressOption,
    complete: Callable[..., list[Row]] | None = None,
) -> list[Row]:
    """Measure every combination of the axes' values, or read it from `cache`, and return the rows.

    `prepare` builds a case from one value of each axis, and `measure` takes that case and those
    values. `method` holds all else that a measurement depends on, and is part of its cache key.
    `complete` takes the case, its rows and the values, and adds columns that the rows lack, or
    returns the same list. It updates an earlier release's rows without measuring them again.
    """
    places = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    rows = []
    with reporting(progress, name) as report, torch.inference_mode(False), torch.enable_grad():
        for done, place in enumerate(places):
            if report:
                report(done / len(places))
            run = prepare(**place)
            key = "" if cache is None else _identity(run, (name, __version__, place, method))
            stored = cache[key] if cache is not None and key in cache else None
            own = measure(run, **place) if stored is None else stored
            own = own if complete is None else complete(run, own, **place)
            if cache is not None and own is not stored:
                cache[key] = own
            rows += [dict(row) for row in own]
    return rows


def _identity(run: Case, settings: object) -> str:
    """Hash a run into its cache key. The outputs and a gradient stand for the network's code."""
    network, digest = run.network, hashlib.sha256(repr(settings).encode())
    outputs, parameters = network(run.x), trainable(network)
    results = [outputs]
    if outputs.requires_grad and parameters:
        weights = torch.arange(outputs.numel()).to(outputs).cos().view_as(outputs)
        results += torch.autograd.grad(outputs, parameters, weights, materialize_grads=True)
    # Rounded, as the last bits vary with the number of threads.
    rounded = [real_entries(result).float() for result in results]
    for tensor in (run.x, run.y, *rounded, *network.parameters()):
        if tensor is not None:
            digest.update(f"{tensor.shape}".encode())
            digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def chosen_device(caller: str, device: Device) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, dtype=torch.float64, device=chosen).cpu()
    except (RuntimeError, TypeError, AssertionError) as error:
        raise NTKValueError(f"{caller}: cannot work in float64 on {device!r}: {error}") from error
    return chosen


def seed_list(caller: str, seeds: int, seed: int) -> list[int]:
    require_count(caller, "seeds", seeds, most=10**6)
    require_count(caller, "seed", seed, least=0)
    return list(range(seed, seed + seeds))


def counts(caller: str, name: str, given: object) -> list[int]:
    """Check an argument that is one positive whole number or several, and return it as a list."""
    values = _several(caller, name, given)
    for value in values:
        require_count(caller, name, value)
    return [int(value) for value in values]


def axis(caller: str, name: str, given: object, whole: bool = False) -> list[Any]:
    """Check the positive values of a sweep, and return them in ascending order, each once."""
    values = counts(caller, name, given) if whole else _several(caller, name, given)
    for value in values:
        require_number(caller, name, value)
    if not values:
        raise NTKValueError(f"{caller}: {name} is empty.")
    return sorted({value if whole else float(value) for value in values})


def _several(caller: str, name: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Real | Iterable):
        raise NTKTypeError(f"{caller}: {name} must be a number or a list of them, not {given!r}.")
    return list(given) if isinstance(given, Iterable) else [given]


def smallest_columns(smallest: Estimate) -> Row:
    return {
        "lambda_min": smallest.value,
        "lambda_min_lower": smallest.lower,
        "lambda_min_upper": smallest.upper,
        "resolved": smallest.resolved,
        "reason": smallest.reason,
    }


def grouped(rows: Iterable[Row], column: str) -> dict[Any, list[Row]]:
    """Group rows by their value in `column`, in the order in which the values first appear."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups
