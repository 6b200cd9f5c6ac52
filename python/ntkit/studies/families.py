"""Builds the networks that a study compares: a built-in one for each activation, or the user's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ntkit.errors import NTKTypeError, NTKValueError, plural, require_choice, require_number
from ntkit.networks import factories
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.factories import Factory
from ntkit.networks.initialisations import INITIALISATIONS
from ntkit.networks.mlp import MLP


@dataclass(frozen=True)
class Families:
    caller: str
    frequencies: dict[str, float | None]  # By activation; the user's network is called `model`.
    init: str
    bias: bool
    model: Factory | None

    @staticmethod
    def of(
        caller: str,
        activations: str | Sequence[str],
        s: float | None,
        init: str,
        bias: bool,
        model: Factory | None,
    ) -> "Families":
        if s is not None:
            require_number(caller, "s", s)
        if model is not None:
            if not callable(model):
                raise NTKTypeError(
                    f"{caller}: model must be a module, or a function that makes one."
                )
            families = Families(caller, {"model": s}, init, bias, model)
            if s is not None:
                families.require("s")
            return families
        names = [activations] if isinstance(activations, str) else list(activations)
        for name in names or [""]:
            require_choice(caller, "activation", name, ACTIVATIONS)
        require_choice(caller, "init", init, INITIALISATIONS)
        frequencies: dict[str, float | None] = {
            name: ACTIVATIONS[name].default_s
            if s is None or (name == "relu" and len(set(names)) > 1)
            else float(s)
            for name in names
        }
        return Families(caller, frequencies, init, bool(bias), None)

    @property
    def names(self) -> list[str]:
        return list(self.frequencies)

    def settings(self, **of_built_in: Any) -> dict[str, Any]:
        own = {"activations": self.names, "s": self.frequencies}
        built_in = {"init": self.init, "bias": self.bias, **of_built_in}
        return own | built_in if self.model is None else own

    def require(self, argument: str) -> None:
        if self.model is not None:
            factories.require_argument(self.caller, self.model, argument)

    def build(
        self,
        name: str,
        seed: int,
        x: Tensor,
        hidden: Sequence[int],
        y: Tensor | None = None,
        **swept: float,
    ) -> nn.Module:
        """Build one network, in float64 on x's device, whose output has y's shape.

        `swept` holds the value of `s` or `width` for this run, if the study varies one.
        """
        s, outputs = swept.get("s", self.frequencies[name]), 1 if y is None else y.shape[1]
        if self.model is None:
            widths = [x.shape[1], *hidden, outputs]
            return MLP(widths, name, s, self.init, self.bias, seed, torch.float64).to(x.device)
        offers = {"input_dim": x.shape[1], **({} if s is None else {"s": s}), **swept}
        made = factories.build(self.caller, self.model, offers, seed)
        made = factories.convert(made, torch.float64, x.device)
        own = factories.outputs_on(self.caller, made, x)
        if y is not None and own != outputs:
            raise NTKValueError(
                f"{self.caller}: the model has {plural(own, 'output')}, and the signal has "
                f"{plural(outputs, 'channel')}. --channels keeps a file's colours or sides."
            )
        return factories.Rows(made)
