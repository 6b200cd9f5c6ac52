"""Runs the tests in `on_device/`, which need a process of their own."""

import sys

import pytest
import torch
from torch.utils import backend_registration

from tools import ROOT, lacking, run

pytestmark = pytest.mark.slow

FILES = sorted(path.name for path in (ROOT / "tests/on_device").glob("test_*.py"))


@pytest.mark.parametrize("name", FILES)
def test_on_a_gpu_or_the_second_device(name):
    can_register = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    if not (can_register or torch.cuda.is_available()):
        lacking("a GPU, or a torch that can register a device from Python")
    lines = run(sys.executable, "-m", "pytest", "-q", f"tests/on_device/{name}", cwd=ROOT)
    assert " passed" in lines[-1]
