"""A torch that lacks a private name that ntkit reads is slower, or refused, and never wrong."""

import json

import pytest

import ntkit
import oracle
import wild_zoo
from ntkit import cli, errors
from ntkit import torch_internals as internals
from oracle import assert_close, points


@pytest.fixture(autouse=True)
def _probed_afresh():
    caches = internals.kind_of, internals._nodes_have_results, internals._missing_essentials

    def forget():
        for cache in (*caches, errors.warn_once):
            cache.cache_clear()

    forget()
    yield
    forget()


def test_this_torch_has_them_all():
    assert internals.missing() == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("Addmm", "layer norm"), ("NativeLayerNorm", "layer norm"), ("Mul", "scaled columns")),
        *(("Embedding", "hash grid"), ("WeightNormInterface", "weight norm"), ("Add", "low rank")),
        *(("Convolution", "conv2d"), ("Select", "polynomial"), ("Div", "divided rows")),
    ],
)
@pytest.mark.parametrize("change", ["a new name", "a new overload"])
def test_a_node_that_cannot_be_read_gets_explicit_gradients(kind, name, change, monkeypatch):
    overloads = ("renamed",) * 4 if change == "a new name" else ()
    monkeypatch.setitem(internals._SAVED, kind, overloads)
    net, x = wild_zoo.MODELS[name][0](), points(6, 3)
    with pytest.warns(UserWarning, match=f"lacks .*{kind}Backward.*explicit gradients"):
        kernel = ntkit.Kernel(net, x)
    assert_close(kernel.dense(), oracle.kernel(net, x))
    assert "explicit" in kernel.coverage.values()


def test_a_graph_that_cannot_be_read_at_all(monkeypatch, capsys):
    monkeypatch.setattr(internals, "_NODE_RESULTS", "_renamed")
    net, x = wild_zoo.MODELS["deep sdf"][0](), points(6, 3)
    with pytest.warns(UserWarning, match="lacks Node._renamed"):
        kernel = ntkit.Kernel(net, x)
    assert_close(kernel.dense(), oracle.kernel(net, x))
    assert set(kernel.coverage.values()) == {"explicit"}
    assert cli.main(["doctor", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["torch_lacks"] == ["_renamed"]


def test_what_has_no_exact_fallback_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(internals, "_ESSENTIAL", ("Tensor._renamed",))
    with pytest.raises(ntkit.NTKError, match=r"has no torch\.Tensor\._renamed"):
        ntkit.ntk(ntkit.MLP([2, 3, 1]), points(2, 2))
