"""Cuts the graph of a model's run from the user's own, at every tensor that requires grad."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from ntkit import torch_internals as internals
from ntkit.extract.attached.plain_forms import PLAIN_FORMS, weight_norm
from ntkit.extract.graph.walk import depends_on, operands_first
from ntkit.extract.stand_ins import StandIns

_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__, torch.tensor)  # type: ignore[attr-defined]


def is_custom(node: Any) -> bool:
    """Return whether a node runs a user's own backward, in Python or in C++."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


@dataclass
class Seen:
    """Holds what one call of the model has done that its output's graph need not show."""

    differentiates: bool = False  # It runs backward passes itself, as a residual does.
    # It takes derivatives in forward mode or in torch.func, whose nodes cannot be called later.
    transforms: bool = False
    nodes: list[Any] = field(default_factory=list)  # Custom ones that its backward passes may run.
    functions: set[str] = field(default_factory=set)  # The custom Functions that it has applied.
    operands: list[Tensor] = field(default_factory=list)  # What those used, if it requires grad.
    detached: list[Tensor] = field(default_factory=list)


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
        self.seen = Seen()

    def rewind(self) -> None:
        super().rewind()
        self.seen = Seen()

    def is_older(self, node: Any) -> bool:
        """Return whether a node belongs to the user's own graph. Each thread numbers its nodes
        from zero, so a number that this one has not reached is also from elsewhere."""
        is_new = self._start <= internals.node_number(node) < internals.next_node_number()
        return not is_new and bool(node.next_functions)

    def is_own(self, leaf: Tensor) -> bool:
        return id(leaf) in self._made

    def can_copy(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is None or internals.is_transformed(tensor):
            return super().can_copy(tensor)
        return self.is_older(tensor.grad_fn) and not depends_on(
            tensor, lambda leaf: id(leaf) in self._parameters or self.is_private(leaf)
        )

    def is_private(self, leaf: Tensor) -> bool:
        return self.is_own(leaf) or self.original(leaf) is not leaf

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
        plain = PLAIN_FORMS.get(func, func)
        result = super().__torch_function__(plain, types, args, kwargs)
        self._note([result, *args[:1]])  # `requires_grad = True` returns nothing.
        self._watch(func, args)
        if plain is weight_norm and torch.is_grad_enabled() and args[2:] == (0,):
            self.normalised[result.grad_fn] = self.swap(args[:2])
        return result

    def _watch(self, func: Callable[..., Any], args: Any) -> None:
        def live(values: Any) -> list[Tensor]:
            tensors = (t for t in internals.trees.tree_leaves(values) if isinstance(t, Tensor))
            return [self.swap(t) for t in tensors if t.requires_grad]

        seen = self.seen
        seen.transforms |= getattr(func, "__name__", "").endswith("make_dual")
        if func in _BACKWARD_PASSES:
            seen.differentiates = True
            seen.transforms |= internals.is_transformed()
            roots = [t.grad_fn for t in live(args[0]) if not internals.is_transformed(t)]
            nodes = (node for root in roots for node, _ in operands_first(root))
            seen.nodes += [node for node in nodes if is_custom(node) and not self.is_older(node)]
        if func in _DETACHING:
            seen.detached += live(args[:1])
        if name := _custom_function(args):
            seen.functions.add(name)
            seen.operands += [t for t in live(args) if not internals.is_transformed(t)]


def _custom_function(args: Any) -> str | None:
    """Name the custom Function that a torch function's call is, or is a part of. No mode sees
    `apply` itself."""
    if args and _is_function(args[0]):  # So torch.func applies one.
        return args[0].__name__
    frame = None if torch.is_grad_enabled() else inspect.currentframe()  # A forward has it off.
    while frame is not None:
        if frame.f_code.co_name == "apply" and _is_function(owner := frame.f_locals.get("cls")):
            return owner.__name__
        frame = frame.f_back
    return None


def _is_function(value: object) -> TypeGuard[type[Function]]:
    return isinstance(value, type) and issubclass(value, Function)
