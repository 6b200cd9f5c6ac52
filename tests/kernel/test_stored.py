"""What this release pickles, and what earlier ones did."""

import copy
import pickle
import pickletools
import sys

import numpy as np
import pytest
import torch

import ntkit
import oracle
import wild_zoo
from ntkit import errors
from ntkit.backend import cpu
from oracle import assert_close, points
from products import jacobian_of
from tools import ROOT, run

STORED = ROOT / "tests/reference/stored"


def test_a_kernel_of_the_first_layout():
    net, x = ntkit.MLP([2, 3, 2], dtype=torch.float64), ntkit.grid(2, 2, dtype=torch.float64)
    kernel, expected = (
        pickle.loads((STORED / "kernel_407a590.pickle").read_bytes()),
        oracle.kernel(net, x),
    )
    assert_close(kernel.dense(), expected)
    assert_close(sum(part @ expected for part in kernel.by_layer().values()), expected @ expected)
    with pytest.raises(ntkit.NTKError, match="Make the kernel again"):
        ntkit.min_eigenvalue(kernel)


def test_kernels_of_the_second_layout_and_the_same_stored_again():
    stored = pickle.loads((STORED / "kernels_92ab391.pickle").read_bytes())
    assert len(stored) == 7 and len(jacobian_of(stored["chunked"][0]).ranges) > 2
    for name, (old, entries, coverage) in stored.items():
        for kernel in (old, pickle.loads(pickle.dumps(old))):
            expected = np.array(entries)
            assert kernel.coverage == coverage
            assert isinstance(kernel.dense(), np.ndarray) == (name == "arrays")
            tolerance = 1e-6 if name == "float32 factors" else 1e-12
            assert_close(kernel.dense(), expected, tolerance)
            assert_close(kernel @ expected, expected @ expected, tolerance)


def test_results_open_in_a_process_that_has_not_imported_ntkit():
    script = "import pickle, sys; results = pickle.load(open(sys.argv[1], 'rb'))\n"
    script += "print(*(type(result).__name__ for result in results))"
    names = run(sys.executable, "-c", script, STORED / "results_92ab391.pickle")
    assert names == [
        "Estimate Eigenpairs Density Solution Prediction BackendStatus Study Study MLP"
    ]
    estimate, *_, study, _, _ = pickle.loads((STORED / "results_92ab391.pickle").read_bytes())
    assert type(estimate) is ntkit.Estimate and type(study) is ntkit.studies.Study
    assert_close(study.fit.network(study.fit.x).detach(), study.fit.y, 1e-3)


@pytest.mark.parametrize("name", ["deep sdf", "hash grid", "two residuals", "wire", "conv2d"])
def test_a_pickle_names_no_private_class(name, route):
    net, x = wild_zoo.MODELS[name][0](), points(6, 3)
    kernel = ntkit.Kernel(route(net), x)
    stored = pickle.dumps(kernel)
    words = [word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)]
    assert [word for word in words if "ntkit" in word] == [ntkit.Kernel.__module__]
    for twin in (pickle.loads(stored), copy.deepcopy(kernel)):
        assert torch.equal(twin.dense(), kernel.dense()) and twin.coverage == kernel.coverage


def test_kernels_that_are_pickled_together_still_pair():
    net = ntkit.MLP([2, 5, 1])
    one, other = kernels = [ntkit.Kernel(net, points(n, 2)) for n in (3, 4)]
    first, second = pickle.loads(pickle.dumps(kernels))
    assert torch.equal(first.cross(second), one.cross(other))


def test_a_chunked_kernel_is_stored_with_its_model_unless_that_has_changed():
    net, x = ntkit.MLP([2, 8, 1], dtype=torch.float64), points(40, 2)
    with ntkit.memory_budget(4000):
        kernel = ntkit.Kernel(net, x, params=[net.layers[0].weight])
    twin = pickle.loads(pickle.dumps(kernel))
    assert jacobian_of(twin).ranges == jacobian_of(kernel).ranges != [slice(0, 40)]
    assert_close(twin.dense(), oracle.kernel(net, x, parameters=[net.layers[0].weight]))
    wild_zoo.shaken(net)
    with pytest.raises(ntkit.NTKError, match="has changed"):
        pickle.dumps(kernel)


def test_a_chunked_kernel_of_a_lambda_names_the_way_to_store_it():
    net, x = ntkit.MLP([2, 16, 1], dtype=torch.float64), points(300, 2)
    with ntkit.memory_budget(6e4):
        kernel = ntkit.Kernel(lambda x: net(x), x)
    with pytest.raises(pickle.PicklingError, match=r"memory budget.*lambda.*kernel.save"):
        pickle.dumps(kernel)
    assert_close(copy.deepcopy(kernel).diagonal(), kernel.diagonal())


def test_a_later_format_is_refused():
    kernel = ntkit.Kernel(ntkit.MLP([2, 3, 1]), points(2, 2))
    with pytest.raises(ntkit.NTKError, match="format 99, which needs a later ntkit"):
        kernel.__setstate__(kernel.__getstate__() | {"version": 99})


def test_a_stored_kernel_takes_the_backend_of_the_machine_that_opens_it(monkeypatch):
    kernel, v = ntkit.Kernel(ntkit.MLP([2, 8, 1]), points(20, 2).float()), torch.ones(20)
    expected, stored = kernel @ v, pickle.dumps(kernel)
    monkeypatch.setenv("NTKIT_ISA", "baseline")
    assert "cpu (baseline)" in repr(pickle.loads(stored))
    monkeypatch.setattr(cpu, "LOAD_FAILURE", "it is missing")
    monkeypatch.delattr(cpu, "_native")
    errors.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="slower 'torch' backend"):
        assert_close(pickle.loads(stored) @ v, expected, 1e-5)
