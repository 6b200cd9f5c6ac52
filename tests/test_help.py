"""`help()` gives every public name's arguments, result and an example, and results print briefly.

pytest runs the examples themselves, as doctests.
"""

import ast
import builtins
import dataclasses
import doctest
import enum
import inspect
import math
import pickle
import re
import typing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ntkit
from ntkit.studies.runs import Fit


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        else:
            yield f"{module.__name__}.{name}", value


PUBLIC = dict(
    item for module in (ntkit, ntkit.compat, ntkit.studies) for item in public_names(module)
)


def entries(text, title):
    """The names that a section such as `Args:` describes."""
    section = re.search(rf"^{title}:\n((?: .*\n?)+)", text, re.MULTILINE)
    heads = re.findall(r"^    ([\w*, ]+): \S", section[1] if section else "", re.MULTILINE)
    return {name.lstrip("*") for head in heads for name in head.split(", ")}


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self"}


def fields(kind):
    is_record = dataclasses.is_dataclass(kind)
    names = (
        [f.name for f in dataclasses.fields(kind)] if is_record else getattr(kind, "_fields", ())
    )
    return {name for name in names if not name.startswith("_")}


def undefined(text):
    """The names that would stop a docstring's examples if they were pasted into a new session."""
    code = "".join(example.source for example in doctest.DocTestParser().get_examples(text))
    used, known = set(), set(vars(builtins))
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else known).add(node.id)
        for field in ("arg", "name", "asname"):  # Of arguments, definitions and imports.
            known.add(None if isinstance(node, ast.keyword) else getattr(node, field, None))
    return used - known


def omissions(value):
    """What the docstring of a function or a class leaves out, or describes although it is gone."""
    text, is_class = inspect.cleandoc(value.__doc__ or ""), inspect.isclass(value)
    found = set() if doctest.DocTestParser().get_examples(text) else {"an example"}
    found |= {f"import {name}" for name in undefined(text)}
    if not is_class:
        found |= arguments(value) ^ entries(text, "Args")
        return found | (set() if re.search(r"^Returns:\n +\S", text, re.MULTILINE) else {"Returns"})
    if fields(value):
        found |= fields(value) ^ entries(text, "Attributes")
    elif issubclass(value, enum.Enum):
        found |= {name for name in value.__members__ if name not in text}
    elif "__init__" in vars(value):
        found |= arguments(value.__init__) ^ entries(text, "Args")
    for name, method in vars(value).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            words = re.findall(r"\w+", own := inspect.getdoc(getattr(value, name)) or "")
            found |= {f"{name}: import {one}" for one in undefined(own)}
            found |= {f"{name}: {one}" for one in arguments(method) if one not in words}
            found |= set() if words else {name}
        elif inspect.isfunction(method) or isinstance(method, property):
            found |= {f"{name}: import {one}" for one in undefined(inspect.getdoc(method) or "")}
    return found


@pytest.mark.parametrize("name", PUBLIC)
def test_help_has_each_argument_the_result_and_an_example(name):
    assert omissions(PUBLIC[name]) == set()


@pytest.mark.parametrize("name", [name for name in ntkit.__all__ if name.islower()])
def test_a_signature_names_its_types_briefly(name):
    """Unless a module postpones its annotations, help() spells out every alias in them."""
    assert not callable(value := getattr(ntkit, name)) or "numpy." not in str(
        inspect.signature(value)
    )


def test_the_check_can_fail():
    def function(x, *, scale=1, **more):
        """Do something with scale.

        Args:
            x, gone: Numbers.
        """

    class Record(typing.NamedTuple):
        """Holds something.

        >>> Record(1)
        """

        value: int

        def scaled(self, factor):
            """Multiply."""

    assert omissions(function) == {"scale", "more", "gone", "Returns", "an example"}
    assert omissions(Record) == {"value", "scaled: factor", "import Record"}


@pytest.fixture(scope="module", params=[torch.as_tensor, np.asarray])
def results(request):
    net, x = ntkit.MLP([2, 32, 32, 1]), request.param(ntkit.grid(12, 12))
    kernel, y = ntkit.Kernel(net, x), x[:, 0]
    return {
        "Estimate": ntkit.min_eigenvalue(kernel),
        "Spectrum": ntkit.spectrum(kernel, targets=y, vectors=3),
        "Solution": ntkit.solve(kernel, y, ridge=1.0),
        "Eigenpairs": ntkit.top_eigenpairs(kernel, 20),
        "Density": ntkit.spectral_density(kernel),
        "Prediction": ntkit.predict(net, x, y, x[:0], ridge=1.0),
        "BackendStatus": ntkit.backends()["cpu"],
        "Study": ntkit.studies.scaling(samples=[4, 8], input_dim=8, widths=[8], seeds=2),
        "Fit": Fit(net, torch.as_tensor(x), torch.as_tensor(y), 1e-6, 1e-5),
    }


def test_results_document_their_fields_and_print_in_a_line(results):
    for name, result in results.items():
        kind = type(result)
        assert kind.__name__ == name
        assert entries(inspect.getdoc(kind), "Attributes") == fields(kind), name
        assert len(repr(result)) < 250 and "\n" not in repr(result), name


def test_results_still_unpack_and_compare(results):
    solution, residual, converged = found = results["Solution"]
    assert found == (solution, residual, converged) and solution is found.solution
    assert [len(results[name]) for name in ("Eigenpairs", "Density", "Prediction")] == [4, 4, 2]
    for name in ("Estimate", "BackendStatus"):
        assert pickle.loads(pickle.dumps(results[name])) == results[name]
    assert results["Study"] != dataclasses.replace(results["Study"], runs=[])


def test_what_is_printed():
    pairs = ntkit.top_eigenpairs(torch.diag(torch.arange(1.0, 7.0)), 5)
    assert repr(pairs._replace(residuals=np.zeros(0))) == (
        "Eigenpairs(values=<float32 (5,): 6, 5, ..., 2>, vectors=<float32 (6, 5)>, "
        "residuals=<float64 (0,)>, converged=True)"
    )
    assert repr(ntkit.Estimate(math.nan, 0.0, math.inf, False, "use float64")) == (
        "Estimate(value=nan, lower=0, upper=inf, resolved=False, reason='use float64')"
    )


@given(st.floats(allow_nan=False))
def test_printed_bounds_are_still_bounds(value):
    text = repr(ntkit.Estimate(value, value, value, True, ""))
    lower, upper = map(float, re.search(r"lower=(\S+), upper=(\S+),", text).groups())
    assert lower <= value <= upper
    assert not 1e-300 < abs(value) < 1e300 or upper - lower <= 1.1e-5 * abs(value)
