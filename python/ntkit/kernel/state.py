"""What a `Kernel` holds, and the plain form in which that is stored.

The plain form has only tensors, numbers, strings, lists and dicts. Factors that exceed the memory
budget are not in memory, so for those it has the model and its input instead.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ntkit.arrays import Inputs, nearly_equal
from ntkit.backend.choice import choose_backend
from ntkit.errors import NTKValueError
from ntkit.extract.chunking import changed
from ntkit.jacobian.plain import from_plain, to_plain
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.kernel.sensitivity import Recipe

VERSION = 3  # Versions 1 and 2 were the objects' own attributes: see `ntkit.migrations`.


class State(NamedTuple):
    gram: Gram  # It is symmetric.
    recipe: Recipe | None  # A stored kernel has none.
    gives_tensors: bool

    def give(self, result: Tensor) -> Any:
        """Return a result as the kind of array that the kernel's input was."""
        return result if self.gives_tensors else result.cpu().numpy()

    def to_plain(self) -> dict[str, Any]:
        gram, jacobian = self.gram, self.gram.left
        if jacobian.ranks.size > 1:
            raise NTKValueError("Kernel: one that was made with group= cannot be stored.")
        plain = {
            "version": VERSION,
            "outputs": gram.reduction,
            "dtype": gram.dtype,
            "backend": "torch" if gram.backend.label == "torch" else "auto",
            "gives_tensors": self.gives_tensors,
        }
        if self.recipe is None or len(jacobian.ranges) == 1:
            return plain | {"jacobian": to_plain(jacobian)}
        first, extractor = jacobian.block(jacobian.ranges[0]), self.recipe.extractor
        source = {
            "model": extractor.model,
            "x": self.recipe.batch.arguments(),
            "params": extractor.selection.chosen,
            "names": list(jacobian.coverage),
            "chunk": first.samples,
            "output": jacobian.output,
        }
        return plain | {"source": source}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "State":
        if plain["version"] != VERSION:
            raise NTKValueError(
                f"Kernel: it was stored in format {plain['version']}, which needs a later ntkit."
            )
        outputs, dtype, backend = plain["outputs"], plain["dtype"], plain["backend"]
        if "jacobian" in plain:
            jacobian = from_plain(plain["jacobian"])
            gram = Gram(
                jacobian, jacobian, outputs, dtype, choose_backend(backend, jacobian.device)
            )
            return State(gram, None, plain["gives_tensors"])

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
        return State(gram, Recipe(request.extractor, request.batches[0]), plain["gives_tensors"])
