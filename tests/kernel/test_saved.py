"""`Kernel.save` and `ntkit.load`."""

import copy
import errno
import io
import json
import os
import pickle
import weakref
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
import wild_zoo
from ntkit.jacobian.protocol import Chunked
from oracle import assert_close, points
from products import jacobian_of
from tools import ROOT

STORED = ROOT / "tests/reference/stored"


class EveryForm(nn.Module):
    """It has a part of each form. The stored file saved_1.ntk holds its kernel on `IDS`."""

    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Embedding(40, 3), nn.Linear(4, 2)
        self.hidden = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        for seed, parameter in enumerate(self.double().parameters()):
            parameter.data = torch.sin(
                seed + torch.arange(parameter.numel()).double() ** 2
            ).view_as(parameter)

    def forward(self, ids):
        return self.last(self.hidden(self.table(ids)).tanh())


IDS = torch.tensor([3, 39, 0, 7, 3])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernel.ntk"


def reloaded(kernel, path):
    kernel.save(path)
    return ntkit.load(path)


def factors(kernel):
    blocks = [block for _, block in jacobian_of(kernel).blocks()]
    parts = [part for block in blocks for name in block.sizes for part in block.parts[name]]
    return [t for part in parts for one in (part, *part.summands()) for t in one.tensors()]


def memory_of(kernel):
    storages = [tensor.untyped_storage() for tensor in factors(kernel)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("name", wild_zoo.MODELS)
def test_any_model_comes_back_as_small_and_with_the_same_sharing(name, path):
    net, x = wild_zoo.MODELS[name][0](), points(5, 3)
    kernel = ntkit.Kernel(net, x)
    loaded = reloaded(kernel, path)
    assert_close(loaded.cross(kernel), oracle.kernel(net, x), 1e-11)
    assert torch.equal(loaded.dense(), kernel.dense()) and loaded.coverage == kernel.coverage
    assert memory_of(loaded) <= memory_of(kernel)
    assert len(set(map(id, factors(loaded)))) == len(set(map(id, factors(kernel))))


@pytest.mark.parametrize("outputs", ["matrix", "trace"])
def test_outputs_layers_and_arrays(outputs, path):
    net = EveryForm()
    kernel = ntkit.Kernel(net, IDS.numpy(), outputs=outputs, backend="torch")
    loaded, expected = reloaded(kernel, path), oracle.kernel(net, IDS, outputs=outputs)
    assert type(loaded.dense()) is np.ndarray and repr(loaded) == repr(kernel)
    assert_close(loaded @ expected, expected @ expected)
    assert_close(np.array(loaded.dense(path.with_suffix(".npy"))), expected)
    assert list(loaded.by_layer()) == list(kernel.by_layer())
    for name, layer in kernel.by_layer().items():
        own = oracle.kernel(net, IDS, None, list(getattr(net, name).parameters()), outputs=outputs)
        assert_close(reloaded(layer, path).dense(), own)
        assert_close(pickle.loads(pickle.dumps(loaded.by_layer()[name])).dense(), own)


@pytest.mark.parametrize("widths", [(3, 1, 2), (1, 4, 1), (3, 4, 1)])
@pytest.mark.parametrize("samples", [0, 1, 4])
def test_thin_layers_few_samples_and_mixed_precision(widths, samples, path):
    a, b, c = widths
    norm = nn.utils.parametrizations.weight_norm
    net, x = nn.Sequential(norm(nn.Linear(a, b)), nn.Tanh(), norm(nn.Linear(b, c))), points(4, a)
    kernel = ntkit.Kernel(net, x[:samples], dtype=torch.float64, factor_dtype=torch.float32)
    expected = oracle.kernel(net.double(), x)[: samples * c, : samples * c]
    loaded = reloaded(kernel, path)
    assert loaded.dtype == torch.float64
    assert_close(loaded.dense(), expected, 1e-5)


def test_names_stay_text(path):
    names = ["", "tensor", "1", "null", "../0.npy", 'é\n"\\\0', "e\u0301\udc80", "__class__"]
    tensors = {name: nn.Parameter(points(2, seed=i)) for i, name in enumerate(names)}

    def model(x):
        return sum(torch.sin(x @ tensor) for tensor in tensors.values())

    loaded = reloaded(ntkit.Kernel(model, points(3, 2), params=tensors), path)
    assert list(loaded.coverage) == names and set(loaded.by_layer()) == set(names)
    assert_close(loaded.dense(), oracle.kernel(model, points(3, 2), None, list(tensors.values())))


def test_a_file_of_the_first_format():
    loaded, expected = ntkit.load(STORED / "saved_1.ntk"), oracle.kernel(EveryForm(), IDS)
    assert_close(loaded.dense(), expected)
    assert_close(loaded.cross(ntkit.Kernel(EveryForm(), IDS)), expected)
    with np.load(STORED / "saved_1.ntk", allow_pickle=False) as archive:
        assert json.loads(archive["ntkit-kernel.json"]) == {"version": 1}
        assert archive["0"].dtype == np.float64


@pytest.mark.slow
def test_chunks_are_saved_and_read_one_at_a_time(path, monkeypatch):
    net, x = wild_zoo.MODELS["deep sdf"][0](), points(120, 3)
    real, earlier, alive = Chunked.block, [], []

    def watched(self, samples):
        alive.append(sum(factor() is not None for factor in earlier))
        block = real(self, samples)
        earlier.append(weakref.ref(block.parts["0.bias"][0].backprops))
        return block

    with ntkit.memory_budget(5e4):
        kernel = ntkit.Kernel(lambda x: net(x), x)  # No pickle could hold this model.
        monkeypatch.setattr(Chunked, "block", watched)
        from_the_file = reloaded(kernel, path)
    assert len(alive) > 2 and not any(alive)
    in_memory, expected = ntkit.load(path), oracle.kernel(net, x)
    assert factors(in_memory)[0] is factors(in_memory)[0]
    assert factors(from_the_file)[0] is not factors(from_the_file)[0]

    wild_zoo.shaken(net)
    with pytest.raises(ntkit.NTKError, match="has changed"):
        kernel.save(path)
    for loaded in (copy.deepcopy(from_the_file), in_memory, reloaded(from_the_file, path)):
        assert_close(loaded.dense(), expected)
        assert_close(loaded.rows([5, 200]), expected[[5, 200]])
        assert_close(sum(k @ expected for k in loaded.by_layer().values()), expected @ expected)


def test_min_eigenvalue_gives_an_exact_zero_and_no_other_bound(path):
    assert ntkit.min_eigenvalue(reloaded(ntkit.Kernel(EveryForm(), IDS), path)).upper == 0
    with pytest.raises(ntkit.NTKError, match="Make the kernel again"):
        ntkit.min_eigenvalue(reloaded(ntkit.Kernel(EveryForm(), IDS[:4]), path))


@pytest.mark.parametrize("name", ["K", "K.npy", "K.tar.gz", "é ü.pt", "k" * 255])
def test_the_name_is_kept(name, tmp_path):
    assert reloaded(ntkit.Kernel(EveryForm(), IDS), str(tmp_path / name)).shape == (10, 10)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_an_existing_file_survives_a_failed_save(fault, path, monkeypatch):
    def fail(file):
        raise fault

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        ntkit.Kernel(EveryForm(), IDS).save(path)
    assert path.read_text() == "earlier" and os.listdir(path.parent) == [path.name]


def test_a_link_and_permissions_are_kept(path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    ntkit.Kernel(EveryForm(), IDS).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert ntkit.load(path).shape == (10, 10)


def test_wrong_arguments(path):
    kernel = ntkit.Kernel(EveryForm(), IDS)
    for call, message in [
        (lambda: kernel.save(path.parent), "it is a folder"),
        (lambda: kernel.save(path / "K"), "there is no folder"),
        (lambda: kernel.save(3), "not int"),
        (lambda: ntkit.load(path), "No such file"),
        (lambda: ntkit.load(path.parent), "is a folder"),
        (lambda: ntkit.load(STORED / "saved_1.ntk", device="cuda:99"), "cannot be used here"),
        (lambda: ntkit.load(STORED / "saved_1.ntk", device="meta"), "holds no numbers"),
    ]:
        with pytest.raises(ntkit.NTKError, match=message):
            call()


@pytest.mark.parametrize(
    ("write", "hint"),
    [
        (lambda file: np.save(file, np.eye(2)), "numpy.load"),
        (lambda file: pickle.dump([1], file), "pickle.load"),
        (lambda file: np.savez(file, K=np.eye(2)), ""),
        (lambda file: torch.save(torch.eye(2), file), ""),
        (lambda file: file.write(b"1,2\n"), ""),
    ],
)
def test_a_foreign_file(write, hint, path):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ntkit.NTKError, match=f"not written by Kernel.save.*{hint}"):
        ntkit.load(path)


def test_a_cut_or_a_changed_byte_is_refused_or_harmless(path):
    data, expected = (STORED / "saved_1.ntk").read_bytes(), oracle.kernel(EveryForm(), IDS)
    for at in range(0, len(data), 29):
        path.write_bytes(data[:at])
        with pytest.raises(ntkit.NTKError, match="cut short"):
            ntkit.load(path)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            loaded = ntkit.load(path)
        except ntkit.NTKError as error:
            assert str(path) in str(error)
        else:
            assert_close(loaded.dense(), expected)


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    """Write the stored file again with valid checksums, after `change` has edited its members."""
    with zipfile.ZipFile(STORED / "saved_1.ntk") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members |= {name: json.loads(data) for name, data in members.items() if name.endswith("json")}
    change(members)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data if isinstance(data, bytes) else json.dumps(data))
    return path


def npy(descr, shape, data):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


def block(members):
    return members["contents.json"]["blocks"][0]


def part(members, name):
    return block(members)["parts"][name][0]


def set_view(members, reference, shape, strides):
    block(members)["tensors"][reference["tensor"]][2:] = shape, strides


def set_table(members, rows):
    part(members, "table.weight")["length"] = 3 * rows
    table = next(p for p in members["contents.json"]["parameters"] if p["name"] == "table.weight")
    table.update(shape=[rows, 3], size=3 * rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["ntkit-kernel.json"].update(version=2), "format 2, which needs a later"),
        (lambda m: m["contents.json"].update(dtype="load"), "settings"),
        (lambda m: m["contents.json"].update(blocks=[]), "no factors"),
        (lambda m: m.pop("0.npy"), "incomplete"),
        (lambda m: m.update({"0.npy": npy("<f8", (2**50,), bytes(80))}), "claims the shape"),
        (lambda m: m.update({"0.npy": npy("|O", (10,), bytes(80))}), "holds object"),
        (lambda m: m.update({"0.npy": npy("<f8", (10,), b"\xff" * 80)}), "NaN"),
        (lambda m: set_view(m, block(m)["output"], [6, 2], [2, 1]), "does not hold"),
        (lambda m: set_view(m, block(m)["output"], [5, 2], [-2, 1]), "does not hold"),
        (lambda m: set_view(m, block(m)["output"], [2**40, 2], [0, 1]), "more rows than"),
        (lambda m: set_view(m, block(m)["output"], [2**40, 0], [1, 1]), "not a real matrix"),
        (lambda m: set_view(m, block(m)["output"], [4, 2], [2, 1]), "wrong shape"),
        (
            lambda m: set_view(m, part(m, "last.weight")["features"], [5, 1, 2**40], [0, 0, 0]),
            "do not fit its shape",
        ),
        (lambda m: part(m, "last.weight").update(form="eval"), "unknown form"),
        (lambda m: part(m, "last.bias").update(extra=1), "incomplete"),
        (lambda m: set_table(m, 39), "positions do not fit"),
        (lambda m: set_table(m, 2**50), "needs 27 PB"),
    ],
)
def test_contents_that_do_not_fit_together(change, message, path):
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.load(rewritten(path, change))


def test_a_compressed_file_is_not_unpacked(path):
    with pytest.raises(ntkit.NTKError, match="compressed"):
        ntkit.load(rewritten(path, len, zipfile.ZIP_DEFLATED))
