"""Cuts the graph of a model's run from the user's own, at every tensor that requires grad."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ntkit import torch_internals as internals
from ntkit.extract.attached.plain_forms import PLAIN_FORMS, weight_norm
from ntkit.extract.graph.walk import depends_on
from ntkit.extract.stand_ins import StandIns


class Leaves(StandIns):
    """Gives a stand-in, which is a leaf, to all that requires grad and was there before the run.

    That leaves out a value computed from the kernel's `parameters`, given by id, because the
    Jacobian runs through it.
    """

    def __init__(self, *args: Any, parameters: Collection[int]) -> None:
        super().__init__(*args)
        self._parameters, self._start = parameters, internals.next_node_number()
        self._made: dict[int, Tensor] = {}  # Leaves of the run itself, such as the input's copy.
        self.normalised: dict[Any, tuple[Tensor, Tensor]] = {}  # v and g, by their weight's node.
        self.hooks_are_on = True
        self.model_differentiates = False  # It runs backward passes itself, as a residual does.

    def is_older(self, node: Any) -> bool:
        """Return whether a node belongs to the user's own graph."""
        return internals.node_number(node) < self._start

    def is_own(self, leaf: Tensor) -> bool:
        return id(leaf) in self._made

    def can_copy(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is None or internals.is_transformed(tensor):
            return super().can_copy(tensor)
        return self.is_older(tensor.grad_fn) and not depends_on(
            tensor, lambda leaf: id(leaf) in self._parameters
        )

    def swap(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad and not self.is_own(value):
            return self.of(value)
        return super().swap(value)

    def add_hook(self, tensor: Tensor, copy: Tensor, hook: Callable[..., Any]) -> None:
        """A parameter's hook is part of the Jacobian. The kernel's gradient, though, meets each
        hook later, in the user's own graph."""
        if id(tensor) in self._parameters:
            copy.register_hook(lambda gradient: hook(gradient) if self.hooks_are_on else None)

    def leave_alone(self, value: Any) -> None:
        super().leave_alone(value)
        # An argument with no axes is the user's own, and any other is a copy.
        self._note([t for t in internals.trees.tree_leaves(value) if getattr(t, "ndim", 0)])

    def _note(self, values: Collection[Any]) -> None:
        for one in values:
            is_leaf = isinstance(one, Tensor) and one.requires_grad and one.grad_fn is None
            if is_leaf and id(one) not in self._copies and self.original(one) is one:
                self._made[id(one)] = one

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.model_differentiates |= func is torch.autograd.grad
        plain = PLAIN_FORMS.get(func, func)
        result = super().__torch_function__(plain, types, args, kwargs)
        self._note([result, *args[:1]])  # `requires_grad = True` returns nothing.
        if plain is weight_norm and torch.is_grad_enabled() and args[2:] == (0,):
            self.normalised[result.grad_fn] = self.swap(args[:2])
        return result
