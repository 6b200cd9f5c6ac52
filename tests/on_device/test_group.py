"""A process group that, like NCCL's, has no backend for the host. It has one rank."""

import pytest
import torch
from torch import distributed

import ntkit
from oracle import assert_close, points


@pytest.fixture
def start(device, tmp_path, monkeypatch):
    """On a GPU this starts NCCL. Otherwise gloo poses as a backend for the second device alone."""

    def only_there(real):
        def collective(tensor, **options):
            assert tensor.device == device, "a host tensor was given to the group"
            work = real(on_host := tensor.cpu(), **options)
            work.wait()
            tensor.copy_(on_host)
            return work

        return collective

    def begin(backend):
        options = {"init_method": (tmp_path / "store").as_uri(), "rank": 0, "world_size": 1}
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        distributed.init_process_group(backend if device.type == "cuda" else "gloo", **options)
        if device.type != "cuda":
            monkeypatch.setattr(distributed, "get_backend", lambda _: backend or "undefined")
            monkeypatch.setattr(distributed, "get_backend_config", lambda _: f"{device.type}:nccl")
            for name in ("all_reduce", "broadcast"):
                monkeypatch.setattr(distributed, name, only_there(getattr(distributed, name)))
        return distributed.group.WORLD

    yield begin
    distributed.destroy_process_group()


@pytest.mark.parametrize("backend", [None, "nccl", "cuda:nccl"])
def test_nccl_by_any_name(backend, start, device):
    net, x = ntkit.MLP([2, 9, 1], dtype=torch.float64), points(20, 2)
    expected = ntkit.Kernel(net, x)
    kernel = ntkit.Kernel(net.to(device), x.to(device), group=start(backend))
    assert_close(kernel.trace().cpu(), expected.trace())
    pairs = [ntkit.top_eigenpairs(k, 2).values.cpu() for k in (kernel, expected)]
    assert_close(*pairs)
