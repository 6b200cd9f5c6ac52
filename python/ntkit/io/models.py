"""Loads a user's network, from `file.py:factory`, and its weights."""

import functools
import importlib.util
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ntkit.errors import NTKError, NTKValueError
from ntkit.io.arrays import named_arrays
from ntkit.networks.factories import convert

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net", "network")
_WRAPPERS = ("module.", "_orig_mod.")  # Of DataParallel and torch.compile.


def load_factory(reference: str, weights: Path | None) -> Callable[..., nn.Module] | nn.Module:
    """Import the file of "file.py:name", and return that factory or module, with its weights."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise NTKValueError(f"--model takes file.py:factory, not {reference!r}.")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location("ntkit_model", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise NTKValueError(f"--model: there is no Python file '{file}'.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours.
    with _users_code(path), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        spec.loader.exec_module(module)
    factory = getattr(module, name, None)
    if not callable(factory):
        raise NTKValueError(f"--model: '{file}' has no function or class named {name!r}.")
    if isinstance(factory, nn.Module):
        return load_weights(factory, weights)

    @functools.wraps(factory, updated=())
    def build(**arguments: Any) -> Any:
        with _users_code(path):
            made = factory(**arguments)
        return load_weights(made, weights) if isinstance(made, nn.Module) else made

    return build


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Send what the user's code prints to stderr, and turn its errors into one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        cause = error if isinstance(error, NTKError) else f"{type(error).__name__}: {error}"
        raise NTKValueError(f"'{path.name}'{line}: {cause}") from error


def load_weights(model: nn.Module, path: Path | None) -> nn.Module:
    """Load the state dict at `path`, if any, into the model. Every name and shape must match."""
    if path is None:
        return model
    state = _state(path)
    for prefix in _WRAPPERS * 2:
        if set(state) != set(model.state_dict()) and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    own = model.state_dict(keep_vars=True)  # safetensors keeps one name of a tied weight.
    given = {id(own[key]): value for key, value in state.items() if key in own}
    state = {**{key: given[id(value)] for key, value in own.items() if id(value) in given}, **state}
    if any(
        isinstance(value, Tensor) and value.dtype.to_real() == torch.float64
        for value in state.values()
    ):
        convert(model, torch.float64, torch.device("cpu"))  # Loading would round them.
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).partition("\n")[2].split())
        raise NTKValueError(f"'{path}' does not fit the network. {cause[:400]}") from error
    return model


def _state(path: Path) -> Mapping[str, Any]:
    try:
        if (suffix := path.suffix.lower()) == ".npz":
            return {
                name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
                for name, array in named_arrays(path).items()
            }
        if suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)  # It is never packed, and its header is checked against it.
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except NTKError:
        raise
    except OSError as error:
        raise NTKValueError(f"cannot read '{path}': {error.strerror or error}.") from error
    except pickle.UnpicklingError as error:
        raise NTKValueError(
            f"'{path}' holds more than tensors, or is no file of torch's. Loading objects could "
            "run code, so save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # A damaged archive fails in many ways.
        source = suffix[1:] if suffix in (".npz", ".safetensors") else "torch.save"
        raise NTKValueError(f"'{path}' is not a whole file of tensors from {source}.") from error
    if isinstance(stored, Mapping):
        inner = (stored[key] for key in _CHECKPOINT_KEYS if isinstance(stored.get(key), Mapping))
        stored = next(inner, stored)
    if not isinstance(stored, Mapping) or not all(isinstance(key, str) for key in stored):
        raise NTKValueError(f"'{path}' holds a {type(stored).__name__}, and not a state dict.")
    return stored
