"""What a `Kernel` holds, and the plain form in which that is stored.

The plain form has only tensors, numbers, strings, lists and dicts. Factors that exceed the memory
budget are not in memory, so for those it has the model and its input instead.
"""

import copy
import dataclasses
import io
import pickle
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ntkit.arrays import Inputs, nearly_equal, real_size
from ntkit.backend.choice import choose_backend
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.extract.chunking import changed
from ntkit.jacobian.joint import Joint, Member
from ntkit.jacobian.plain import Stored, as_copy_of, as_stored, from_plain, to_plain
from ntkit.jacobian.protocol import Jacobian, Parameter
from ntkit.jacobian.sharded import local_of
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.kernel.sensitivity import Recipe, Recipes

VERSION = 3  # Versions 1 and 2 were the objects' own attributes: see `ntkit.migrations`.
STACK_VERSION = 4  # Only a stack has it.


class _Unpicklable(NTKTypeError, pickle.PicklingError, AttributeError):
    """It is each of the errors that pickle itself raises."""


class _WithoutTensors(pickle.Pickler):
    def persistent_id(self, obj: object) -> int | None:
        return 0 if isinstance(obj, Tensor) else None


def _pickler_takes_code() -> bool:
    """Return whether the caller is one of the picklers that can store a lambda."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any({"cloudpickle", "dill"} & set(name.split(".")) for name in modules)


def unused_in(settings: Mapping[str, Any]) -> tuple[Parameter, ...]:
    """Return a stored kernel's unused parameters. Earlier releases did not store their shapes."""
    return tuple(
        Stored(None, p["name"], p["name"], tuple(p["shape"]), p["size"])
        for p in settings.get("unused", ())
    )


class State(NamedTuple):
    """This is all that a `Kernel` holds."""

    gram: Gram  # It is symmetric.
    recipe: Recipe | Recipes | None  # A stored kernel has none, and a stack has its members'.
    gives_tensors: bool
    unused: tuple[Parameter, ...] = ()  # They are trainable, and no row here depends on them.

    @staticmethod
    def live(gram: Gram, recipe: Recipe, gives_tensors: bool) -> "State":
        """Return the state of a kernel whose model has just been evaluated."""
        unused = tuple(
            Parameter(tensor, name, name, tuple(tensor.shape), real_size(tensor))
            for name, tensor in recipe.extractor.selection.parameters()
            if gram.left.coverage.get(name) == "unused" and not is_lazy(tensor)
        )
        return State(gram, recipe, gives_tensors, unused)

    def only(self, names: Collection[str]) -> "State":
        """Return the kernel of some of the parameters."""
        unused = tuple(parameter for parameter in self.unused if parameter.name in names)
        return self._replace(gram=self.gram.between(self.gram.left.only(names)), unused=unused)

    def columns(self) -> Jacobian:
        """Return the parameters that pair with another kernel's, as a Jacobian with no rows. Those
        that this rank's rows miss may be used on another."""
        jacobian = self.gram.left
        return jacobian.columns(self.unused if jacobian.ranks.size > 1 else ())

    def leaves(self) -> list[tuple["State", float, Mapping[str, str]]]:
        """List this rank's rows as kernels that are no stacks, each with its weight and with this
        kernel's name for each of its parameters."""
        local = local_of(self.gram.left)
        if not isinstance(local, Joint):
            own = self._replace(gram=self.gram.between(local))
            return [(own, 1.0, {name: name for name in local.sizes})]
        assert isinstance(self.recipe, Recipes)
        return [
            (State(self.gram.between(m.jacobian), recipe, self.gives_tensors), m.weight, m.names)
            for m, recipe in self.recipe.members(self.gram)
        ]

    def give(self, result: Tensor) -> Any:
        """Return a result as the kind of array that the kernel's input was."""
        return result if self.gives_tensors else result.cpu().numpy()

    def settings(self) -> dict[str, Any]:
        """Return what every stored form has beside the Jacobian, or raise if there can be none."""
        gram = self.gram
        if gram.left.ranks.size > 1:
            raise NTKValueError("Kernel: one that was made with group= cannot be stored.")
        # Earlier releases pass over this entry, so it needs no new version.
        unused = [{"name": p.name, "shape": p.shape, "size": p.size} for p in self.unused]
        return ({"unused": unused} if unused else {}) | {
            "outputs": gram.reduction,
            "dtype": gram.dtype,
            "backend": "torch" if gram.backend.label == "torch" else "auto",
            "gives_tensors": self.gives_tensors,
        }

    @staticmethod
    def stored(
        jacobian: Jacobian, settings: dict[str, Any], recipes: Recipes | None = None
    ) -> "State":
        """Return the state of a kernel that has its factors and no model. Only the members of a
        stack may have `recipes`."""
        if isinstance(jacobian, Joint):
            recipes = recipes or Recipes((None,) * len(jacobian.members))
        backend = choose_backend(settings["backend"], jacobian.device)
        gram = Gram(jacobian, jacobian, settings["outputs"], settings["dtype"], backend)
        return State(gram, recipes, settings["gives_tensors"], unused_in(settings))

    @staticmethod
    def _stack(
        leaves: Sequence[tuple["State", float, Mapping[str, str]]],
        parameters: Sequence[Parameter],
        coverage: dict[str, str],
        settings: dict[str, Any],
    ) -> "State":
        members = [Member.of(leaf.gram.left, weight, names) for leaf, weight, names in leaves]
        recipes = Recipes(tuple(leaf.own_recipe for leaf, _, _ in leaves))
        return State.stored(Joint.of(members, parameters, coverage), settings, recipes)

    @property
    def own_recipe(self) -> Recipe | None:
        """The recipe of a kernel that is no stack."""
        assert not isinstance(self.recipe, Recipes)
        return self.recipe

    def copied(self, memo: dict[int, Any]) -> "State":
        """Return a deep copy, which pairs with other kernels as this one does."""
        settings, original = self.settings(), self.gram.left
        own = (p._replace(tensor=copy.deepcopy(p.tensor, memo)) for p in original.parameters)
        if isinstance(original, Joint):
            leaves = [(leaf.copied(memo), weight, names) for leaf, weight, names in self.leaves()]
            twin = State._stack(leaves, tuple(own), original.coverage, settings)
        elif self._is_stored_as_factors():  # They are never written to, so the two can share them.
            twin = State.stored(dataclasses.replace(original, parameters=tuple(own)), settings)
        else:
            plain = self.to_plain()
            model = plain["source"]["model"]  # A function is not copied, so it keeps its tensors.
            is_copied = copy.deepcopy(model, memo) is not model
            twin = State.from_plain(copy.deepcopy(plain, memo) if is_copied else plain)
        return twin._replace(gram=twin.gram.between(as_copy_of(original, twin.gram.left)))

    def _is_stored_as_factors(self) -> bool:
        return self.recipe is None or len(self.gram.left.ranges) == 1

    def to_plain(self) -> dict[str, Any]:
        plain, jacobian = {"version": VERSION, **self.settings()}, self.gram.left
        if isinstance(jacobian, Joint):
            return plain | {
                "version": STACK_VERSION,
                "members": [(own.to_plain(), w, dict(names)) for own, w, names in self.leaves()],
                "parameters": [parameter._asdict() for parameter in jacobian.parameters],
                "coverage": jacobian.coverage,
            }
        if self._is_stored_as_factors():
            return plain | {"jacobian": to_plain(jacobian)}
        assert isinstance(self.recipe, Recipe)
        first, extractor = jacobian.block(jacobian.ranges[0]), self.recipe.extractor
        if extractor.is_outdated():  # What is stored is the model, and not its chain.
            raise changed("the model")
        source = {
            "model": extractor.model,
            "x": self.recipe.batch.arguments(),
            "params": extractor.selection.chosen,
            "names": list(jacobian.coverage),
            "chunk": first.samples,
            "output": jacobian.output,
        }
        return plain | {"source": source}

    def to_pickle(self) -> dict[str, Any]:
        """Return the plain form, or raise if it has a model that the pickler cannot take."""
        plain = self.to_plain()
        leaves = [own for own, _, _ in plain["members"]] if "members" in plain else [plain]
        sources = [own["source"] for own in leaves if "source" in own]
        if sources and not _pickler_takes_code():
            try:
                _WithoutTensors(io.BytesIO()).dump(sources)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise _Unpicklable(
                    "Kernel: its factors exceed the memory budget, so a pickle holds its model "
                    f"instead, and that cannot be pickled ({error}). Use kernel.save(path), or "
                    "define the model at the top level of a module."
                ) from error
        return plain

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "State":
        if plain["version"] == STACK_VERSION and "members" in plain:
            leaves = [(State.from_plain(own), w, names) for own, w, names in plain["members"]]
            parameters = [Stored(**fields) for fields in plain["parameters"]]
            return State._stack(leaves, parameters, plain["coverage"], plain)
        if plain["version"] != VERSION:
            raise NTKValueError(
                f"Kernel: it was stored in format {plain['version']}, which needs a later ntkit."
            )
        if "jacobian" in plain:
            return State.stored(from_plain(plain["jacobian"]), plain)

        outputs, dtype, backend = plain["outputs"], plain["dtype"], plain["backend"]
        source = plain["source"]
        model, output = source["model"], source["output"]
        args, kwargs = source["x"]
        x = {"x": Inputs(*args, **kwargs)}
        request = Request(model, x, outputs, source["params"], dtype, output.dtype, backend)
        gram = request.gram(lasting=True, chunk=source["chunk"])
        if not nearly_equal(gram.left.output, output, output):
            raise changed("the model")
        if set(source["names"]) != set(gram.left.coverage):  # It is the kernel of one layer.
            gram = gram.between(gram.left.only(source["names"]))
        gram = gram.between(as_stored(gram.left))
        recipe = Recipe(request.extractor, request.batches[0])
        return State.live(gram, recipe, plain["gives_tensors"])
