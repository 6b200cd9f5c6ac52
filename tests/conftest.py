import pytest
import torch
from hypothesis import HealthCheck, settings

from ntkit.backend import cpu
from ntkit.kernel import direct

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    # The fixtures below only set the environment, which every example can share.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

assert cpu.LOAD_FAILURE is None, cpu.LOAD_FAILURE
ISAS = cpu.usable_isas()  # Not from backends(), which would try a GPU's kernels.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _functions_take_the_graph_route(request, monkeypatch):
    """Tests write `lambda x: net(x)` to have a chain's graph read, which `ntk` would see through.
    Those that are about just that ask for `functions_recognised`."""
    known_chain = direct.known_chain

    def of_modules_alone(model):
        return known_chain(model) if isinstance(model, torch.nn.Module) else None

    if "functions_recognised" not in request.fixturenames:
        monkeypatch.setattr(direct, "known_chain", of_modules_alone)


@pytest.fixture
def functions_recognised():
    """Lets `ntk` sweep a function that is a plain chain, as it does outside the tests."""


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    """Each instruction set that this machine can run."""
    monkeypatch.setenv("NTKIT_ISA", request.param)
    return request.param


@pytest.fixture(params=[*ISAS, "torch"])
def backend(request, monkeypatch):
    """The `backend` argument, once for each instruction set and once for the portable one."""
    if request.param == "torch":
        return "torch"
    monkeypatch.setenv("NTKIT_ISA", request.param)
    return "cpu"


@pytest.fixture(params=["sweep", "capture"])
def route(request):
    """Wraps an MLP so that it takes each route to factors: here a function is never swept."""
    return (lambda net: net) if request.param == "sweep" else (lambda net: lambda x: net(x))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
