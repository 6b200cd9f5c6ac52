"""These tests run on a GPU if there is one. Otherwise they run on the second device, where the
emulator stands in for the card: ntkit then takes its CUDA backend, as it would on hardware."""

import contextlib
import warnings

import pytest
import torch

from emulator import EmulatedGpu
from ntkit.backend.cuda import gpu
from ntkit.cli import inputs
from tools import place

HARDWARE = torch.cuda.is_available()
if not HARDWARE:
    import second_device


class _Card(EmulatedGpu):
    """The emulated kernels, on the second device's tensors."""

    def __init__(self):
        super().__init__()
        self.device = second_device.DEVICE

    def holds(self, tensor):
        return tensor.device == self.device


@pytest.fixture
def simulated():
    """The second device's package, for tests that have to change how the card behaves."""
    if HARDWARE:
        pytest.skip("needs the second device")
    return second_device


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """After each test, no index may have been out of range."""
    if HARDWARE:
        yield torch.device("cuda", 0)
        torch.cuda.synchronize()  # This raises after an assertion in a kernel.
        return

    card, open_gpu, device_of = _Card(), gpu.open_gpu, inputs.device_of

    def with_a_card(options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            chosen = device_of(options)
        return card.device if chosen.type == "cuda" else chosen

    monkeypatch.setattr(gpu, "open_gpu", lambda at: open_gpu(at) if at.type == "cpu" else card)
    monkeypatch.setattr(inputs, "device_of", with_a_card)
    second_device.RANGE_FAULTS.clear()
    yield card.device
    assert second_device.RANGE_FAULTS == []


@pytest.fixture
def waits():
    """Takes a call, and gives the places where ntkit's own code waited for the device in it."""

    def count(call):
        with _logged_waits() as places:
            call()
        # These only start the model's backward pass, whose waits are the model's own.
        theirs = (":differentiate:", ":_by_columns:")
        return [at for at in places if at.startswith("ntkit.") and not any(t in at for t in theirs)]

    return count


@contextlib.contextmanager
def _logged_waits():
    places = []
    if not HARDWARE:
        second_device.WAITS.clear()
        yield places
        places += [at for _, at in second_device.WAITS]
        return

    def heard(message, *_, **__):
        if "called a synchronizing" in str(message):
            places.append(place())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = heard
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
