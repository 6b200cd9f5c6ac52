"""Private copies that take the place of the user's tensors while a model runs."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ntkit import torch_internals as internals
from ntkit.extract.selection import Selection
from ntkit.full_precision import without_dnn_library

# By a tensor's id: the values that its stand-in is to have, and whether it is to be trainable.
Values: TypeAlias = Mapping[int, tuple[Tensor, bool]]

# The two ways to put a hook on a gradient, which the graph does not show.
_HOOKING = (Tensor.register_hook, Tensor.grad_fn.__get__)  # type: ignore[union-attr]
_MARK = "_ntkit_stand_in"


def is_stand_in(leaf: Tensor) -> bool:
    """Return whether any run has made this leaf. A value that a model caches leads to its
    stand-ins long after the run."""
    return _MARK in vars(leaf)


class NeedsConversion(BaseException):
    """A function's parameter has another dtype than was asked for, so its run must start again.
    The model's own `except Exception` must not catch this."""


class StandIns(TorchFunctionMode):
    """Makes each stand-in on first use. As a mode, it hands them to every torch function that this
    thread calls, so even a function's closure works on copies, and other threads see nothing.

    If `convert`, every floating tensor that was there before the run is given `dtype`.
    """

    def __init__(
        self, selection: Selection, dtype: torch.dtype | None, convert: bool, values: Values
    ) -> None:
        super().__init__()
        self._selection, self._dtype, self._convert, self._values = (
            selection,
            dtype,
            convert,
            values,
        )
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}  # By the id of each copy.
        self._own: dict[int, Tensor] = {}  # What the model made itself in another dtype.
        self._allocated: set[int] = set()  # The addresses of the empty tensors that it made.
        self.steps = 0  # Functions that have been called.
        self.hooked = False
        # If set, it is told of each function's call: the function, its arguments and its result.
        self.listener: Callable[[Any, list[Any], dict[str, Any], Any], None] | None = None

    def original(self, tensor: Tensor) -> Tensor:
        """Return the user's tensor that this one stands in for, or else itself."""
        return self._originals.get(id(tensor), tensor)

    def can_copy(self, tensor: Tensor) -> bool:
        return not (
            id(tensor) in self._originals
            or internals.is_transformed(tensor)
            or not tensor.is_leaf
            or tensor.is_meta
            or nn.parameter.is_lazy(tensor)
            # The parameters of a layer that the model has just built must be initialised.
            or (bool(self._allocated) and tensor.data_ptr() in self._allocated)
        )

    def of(self, tensor: Tensor) -> Tensor:
        """Return the tensor's stand-in, or itself if it cannot have one."""
        if id(tensor) not in self._copies:
            if not self.can_copy(tensor):
                return tensor
            self._selection.claims(tensor)
            copy = internals.unobserved(self._copy, tensor)
            self._copies[id(tensor)], self._originals[id(copy)] = copy, tensor
        return self._copies[id(tensor)]

    def _copy(self, tensor: Tensor) -> Tensor:
        values, trainable = self._values.get(id(tensor)) or (tensor, tensor.requires_grad)
        dtype = self._wanted(values.dtype)
        if dtype != values.dtype and not self._convert:
            if self._selection.includes(tensor, trainable):
                raise NeedsConversion
            dtype = values.dtype
        copy = values.detach().to(dtype, copy=True)
        if type(copy) is Tensor:
            copy = internals.as_leaf(type(tensor), copy, trainable)
            vars(copy).update(vars(tensor))
        elif trainable:  # Its class has carried itself through the copy.
            copy.requires_grad_()
        for hook in internals.gradient_hooks(tensor) if trainable else ():
            self.add_hook(tensor, copy, hook)
        vars(copy)[_MARK] = True
        return copy

    def add_hook(self, tensor: Tensor, copy: Tensor, hook: Callable[..., Any]) -> None:
        """Give a tensor's stand-in one of its gradient hooks."""
        copy.register_hook(hook)

    def _wanted(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_floating_point:
            return self._dtype or (dtype if dtype.itemsize >= 4 else torch.float32)
        return self._dtype.to_complex() if self._dtype and dtype.is_complex else dtype

    def rewind(self) -> None:
        """Undo what the model wrote to the stand-ins. Trainable ones keep their identity."""
        self._copies = {key: copy for key, copy in self._copies.items() if copy.requires_grad}
        self._originals = {id(copy): self._originals[id(copy)] for copy in self._copies.values()}
        for copy in self._copies.values():
            copy.data, copy.grad = self._copy(self.original(copy)).data, None

    def swap(self, value: Any) -> Any:
        """Replace the user's tensors in a function's argument."""
        if isinstance(value, Tensor):
            key = id(value)
            if key in self._copies or key in self._originals:
                return self._copies.get(key, value)
            is_users = isinstance(value, nn.Parameter) or self._selection.claims(value)
            return self.of(value) if is_users or self._is_to_convert(value) else value
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        return value

    def _is_to_convert(self, tensor: Tensor) -> bool:
        unlike = self._convert and self._wanted(tensor.dtype) != tensor.dtype
        return unlike and id(tensor) not in self._own

    def leave_alone(self, value: Any) -> None:
        """Mark tensors as the run's own, so that a cast in the model's code stays as written."""
        for tensor in internals.trees.tree_leaves(value) if self._convert else ():
            if isinstance(tensor, Tensor) and self._is_to_convert(tensor):
                self._own[id(tensor)] = tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.hooked |= func in _HOOKING
        given = list(map(self.swap, args))
        options = {key: self.swap(value) for key, value in kwargs.items()} if kwargs else {}
        result: Any
        if func is torch.lstm:  # oneDNN would hide the whole layer in one node, in float32.
            with without_dnn_library(given[0].device):
                result = func(*given, **options)
        else:
            result = func(*given, **options)
        self.steps += 1
        if self.listener is not None:
            self.listener(func, given, options, result)
        if func is torch.empty:
            self._allocated.add(result.data_ptr())
        if given and result is given[0]:  # As from `w.to(device)`, which the user's code may keep.
            return args[0]
        self.leave_alone(result)
        return result
