"""`GaussNewton`: an optimiser for sums of squares, which takes its steps from the kernel."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ntkit.arrays import FLOATS, dtype_name
from ntkit.errors import NTKTypeError, NTKValueError, require_number, warn
from ntkit.full_precision import ordinary_torch
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers.stages import Stages
from ntkit.training.blocks import Blocks, Weights, checked_blocks
from ntkit.training.damped import linear_system
from ntkit.training.least_squares import LeastSquares
from ntkit.training.search import FIRST_DAMPING, MOST_DAMPING, Outcome, search, sum_of_squares

_NOISE = 4  # Residuals within this factor of their rounding are as small as they can be.
_DROWNED = 100  # And so are those within this, once a step gains no more than the rounding.
_STUCK = 1e-3  # A step that fails was expected to remove at least this share of the loss.


class GaussNewton(torch.optim.Optimizer):
    """Minimises a sum of squared residuals by damped Gauss-Newton steps, δ = −Jᵀ(K + μI)⁻¹ r.

    It is a full-batch method: give every step the same points. There is no learning rate, as the
    damping μ adapts by itself. A step solves with the smaller of K and JᵀJ, or with neither if
    that exceeds the memory budget. Use float64 for errors below about 1e-5.

    Args:
        params: Tensors, or groups of them, as for any torch optimiser. Those that do not require
            grad, or that the residuals do not depend on, stay as they are. All are solved for
            together, so a group has no options of its own.
        damping: The first μ, as a share of the kernel's trace, up to 1. The default starts with
            the boldest step that lowers the loss. A larger one, such as 1e-2, fits the smooth part
            of the data first.

    >>> import ntkit
    >>> import torch
    >>> from ntkit import GaussNewton
    >>> net = ntkit.MLP([1, 32, 1], activation="sin", dtype=torch.float64)
    >>> x = ntkit.grid(12, dtype=torch.float64)
    >>> optimiser = GaussNewton(net.parameters())
    >>> blocks = [(lambda x, y: net(x) - y, ntkit.Inputs(x, x.abs()))]
    >>> losses = [float(optimiser.step(blocks)) for _ in range(10)]
    >>> losses[0] > 1 and losses[-1] < 1e-20
    True
    """

    def __init__(self, params: ParamsT, *, damping: float = FIRST_DAMPING) -> None:
        super().__init__(params, {"damping": _checked_damping(damping)})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, which are trained from the next step on.

        Args:
            param_group: A dict with `params`. It may hold labels of your own, but no option.
        """
        given = param_group if isinstance(param_group, dict) else {}
        for option in ("lr", "weight_decay", "damping"):
            if option in given and given[option] != self.defaults.get(option, 0):
                raise NTKValueError(
                    f"GaussNewton: a group cannot have its own {option}. One damping serves all "
                    "parameters in place of a learning rate, and a penalty is a block of residuals."
                )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from where another `GaussNewton` was.

        Args:
            state_dict: What its `state_dict` returned. That of another optimiser is refused.
        """
        if not all("damping" in group for group in state_dict.get("param_groups", [{}])):
            raise NTKValueError(
                "GaussNewton: this is not the state_dict of a GaussNewton. To go on from another "
                "optimiser, load only the model's."
            )
        super().load_state_dict(state_dict)

    @property
    def damping(self) -> float:
        """The damping that the next step starts from, as a share of the kernel's trace."""
        return _checked_damping(self._kept.get("damping", self.param_groups[0]["damping"]))

    @property
    def _all(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def _kept(self) -> dict[str, Any]:
        """The state, which is stored under the first parameter, as that of torch's L-BFGS is."""
        return self.state.get(self._all[0], {}) if self._all else {}

    def step(  # type: ignore[override]
        self,
        blocks: Blocks = None,  # type: ignore[assignment]  # So that step() can be explained.
        weights: Weights = None,
        *,
        independent: bool = True,
        progress: ProgressOption = None,
    ) -> Tensor:
        """Take one step that lowers the loss, Σ weight² ‖residual‖² over the blocks.

        If no step lowers it, nothing changes. Nor does anything if this raises or is interrupted.
        The functions are called several times. `.grad` is neither read nor written.

        Args:
            blocks: A list of `(residual_function, x)`. Each is a model and its input as for `ntk`:
                the function gives one row of residuals for each row of x, and may differentiate by
                x. Targets go beside x, as in `(lambda x, y: net(x) - y, ntkit.Inputs(x, y))`.
            weights: One number for each block. By default all are 1. For a block's mean square,
                pass one over the root of its number of residuals.
            independent: False lets a row's residuals depend on other rows, as for `ntk`.
            progress: As for `ntk`.

        Returns:
            The loss before the step, as a float64 tensor with no axes.

        >>> import torch
        >>> from ntkit import GaussNewton
        >>> rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
        >>> blocks = [(lambda t: rate * t - 3 * t, torch.tensor([1.0, 2.0]))]
        >>> float(GaussNewton([rate]).step(blocks)), round(rate.item(), 9)
        (20.0, 3.0)
        """
        checked, params = checked_blocks(blocks, weights), self._trainable()
        device = next(iter(params.values())).device
        if not checked:
            return torch.zeros((), dtype=torch.float64, device=device)
        with reporting(progress, "GaussNewton") as report, ordinary_torch(device):
            stages = Stages(report)
            stages.take(0.2)
            problem = LeastSquares(checked, params, independent)
            outcome = Outcome(None, self.damping, 0.0)
            has_loss = sum_of_squares(problem.residual) > 0
            if has_loss and (linear := linear_system(problem.operator, stages)).trace:
                how = problem.residual_after, problem.residual, self.damping, stages
                outcome = search(linear, *how)
                _warn_of_limits(problem, outcome)
                _warn_of_scales(problem, outcome)
            loss = torch.tensor(problem.loss, dtype=torch.float64, device=device)
        if outcome.change is not None:
            self._commit(problem, outcome.change, outcome.damping)
        return loss

    def _commit(self, problem: LeastSquares, change: Tensor, damping: float) -> None:
        first, before = self._all[0], self._kept
        try:
            problem.move(change)
            # A new dict, since one that `state_dict` has given out must not change.
            self.state[first] = {"step": before.get("step", 0) + 1, "damping": damping}
        except BaseException:
            problem.restore()
            self.state.pop(first, None)
            self.state.update({first: before} if before else {})
            raise

    def _trainable(self) -> dict[str, Tensor]:
        """Return the parameters that require grad, each once, by the names that messages use."""
        numbered = {id(p): (f"params[{i}]", p) for i, p in enumerate(self._all) if p.requires_grad}
        if not (params := dict(numbered.values())):
            raise NTKValueError("GaussNewton: none of its parameters has requires_grad=True.")
        first, device = next((name, p.device) for name, p in params.items())
        for name, parameter in params.items():
            if parameter.dtype.to_real() not in FLOATS:
                raise NTKTypeError(
                    f"GaussNewton: {name} is {dtype_name(parameter.dtype)}, which would round the "
                    "steps away. Use float32, or better float64."
                )
            if parameter.device != device:
                raise NTKValueError(
                    f"GaussNewton: {first} is on {device} and {name} is on {parameter.device}. "
                    "Move them to one device."
                )
        _require_apart(params)
        return params


def _checked_damping(damping: float) -> float:
    require_number("GaussNewton", "damping", damping)
    if damping > MOST_DAMPING:
        raise NTKValueError(
            f"GaussNewton: damping is a share of the kernel's trace, at most 1, not {damping}."
        )
    return float(damping)


def _require_apart(params: dict[str, Tensor]) -> None:
    """Refuse parameters that share an entry in memory, as one's step would overwrite the other's.
    They may be disjoint views of one tensor."""
    by_storage = defaultdict(list)
    for name, parameter in params.items():
        is_plain = type(parameter) in (Tensor, nn.Parameter) and parameter.layout == torch.strided
        if is_plain and not parameter.is_meta and parameter.numel():
            by_storage[parameter.untyped_storage().data_ptr()].append((name, parameter))
    for group in by_storage.values():
        if len(group) == 1:
            continue
        # Each slot stands for four bytes, and holds the number of the parameter that has them.
        owners = torch.full([group[0][1].untyped_storage().nbytes() // 4], -1, device="cpu")
        for i, (name, parameter) in enumerate(group):
            slots = parameter.element_size() // 4
            strides = [*(slots * stride for stride in parameter.stride()), 1]
            own = owners.as_strided(
                [*parameter.shape, slots], strides, slots * parameter.storage_offset()
            )
            if (other := int(own.max())) >= 0:
                raise NTKValueError(
                    f"GaussNewton: {group[other][0]} and {name} share memory, and yet are two "
                    "parameters. To tie weights, use one parameter in both places."
                )
            own.fill_(i)


def _warn_of_scales(problem: LeastSquares, outcome: Outcome) -> None:
    """Warn if the loss has stalled only because one unit cannot suit all of a tensor's entries."""
    loss = sum_of_squares(problem.residual)
    name = problem.held_back(_STUCK) if outcome.promised <= _STUCK * loss else None
    if name and math.sqrt(loss) > _DROWNED * problem.rounding():
        warn(
            f"GaussNewton: this is no minimum, but the entries of {name} differ so much in scale "
            "that some cannot move. Make each a tensor of its own, or rescale them to be near 1."
        )


def _warn_of_limits(problem: LeastSquares, outcome: Outcome) -> None:
    """Warn if something other than a minimum, or float64 itself, stops the loss from falling."""
    size = float(problem.residual.norm())
    is_narrow = any(p.dtype.to_real() == torch.float32 for p in problem.parameters)
    is_stuck = outcome.change is None and outcome.promised > _STUCK * size**2
    if not (is_narrow or is_stuck):
        return
    rounding = problem.rounding()
    margin: float = _DROWNED if outcome.promised <= _NOISE * rounding**2 else _NOISE
    if is_stuck:  # The residuals' own arithmetic can round far more than the parameters do.
        margin = 1 / math.sqrt(torch.finfo(torch.float32 if is_narrow else torch.float64).eps)
    by_rounding = size <= margin * rounding
    if is_narrow and by_rounding:
        warn(
            "GaussNewton: float32's rounding now limits the loss. To go further, convert the "
            "parameters and the data to float64, as by net.double()."
        )
    elif is_stuck and not by_rounding:
        warn(
            "GaussNewton: no step lowers the loss, although the residuals' gradients say that one "
            "should. Check the functions for a kink or a NaN close by, for detach(), and for "
            "arithmetic in float32."
        )
