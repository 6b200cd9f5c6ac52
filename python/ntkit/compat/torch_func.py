"""Offers the two functions of PyTorch's NTK tutorial. Both take the same route here."""

from collections.abc import Callable
from typing import Any

from ntkit.arrays import like
from ntkit.compat._bound import Bound, Call, Weights, gram_between
from ntkit.compat._nests import are_equal, as_input, first_array, is_array, leaves_by_path
from ntkit.errors import require_choice

__all__ = ["empirical_ntk_jacobian_contraction", "empirical_ntk_ntk_vps"]


def empirical_ntk_jacobian_contraction(
    fnet_single: Callable[..., Any], params: Any, x1: Any, x2: Any, compute: str = "full"
) -> Any:
    """Compute the empirical NTK of a function of one sample.

    The function runs under `torch.func.vmap`. Where that fails, as for a GRU or a branch on the
    data, it is called on each sample in turn, which is as exact but slower.

    Args:
        fnet_single: `fnet_single(params, sample)` gives one sample's O outputs.
        params: The tensors to differentiate by, in any nest of tuples, lists and dicts.
        x1: N samples, as a tensor or a nest of tensors with one row per sample.
        x2: M samples. If they equal x1, only one triangle is computed.
        compute: `full` (N, M, O, O); `trace` (N, M), a sum over outputs; or `diagonal` (N, M, O).

    Returns:
        The kernel, detached, in the shape that `compute` names.

    >>> import torch
    >>> from ntkit.compat.torch_func import empirical_ntk_jacobian_contraction
    >>> x, w = torch.tensor([[1.0], [2.0]]), torch.ones(3, 1)
    >>> empirical_ntk_jacobian_contraction(lambda w, x: w @ x, w, x, x, "trace").tolist()
    [[3.0, 6.0], [6.0, 12.0]]
    """
    require_choice("ntk", "compute", compute, ("full", "trace", "diagonal"))
    x1, x2 = as_input(x1), as_input(x2)
    calls = []
    for name, x in ({"x": x1} if x2 is None or are_equal(x1, x2) else {"x1": x1, "x2": x2}).items():
        axes = {path: 0 for path, leaf in leaves_by_path((x, {})).items() if is_array(leaf)}
        calls.append(Call(fnet_single, name, x, {}, axes, "sample"))
    weights = Weights(params)
    gram = gram_between([Bound(call, weights) for call in calls], compute)
    return like(gram.dense(), first_array(x1))


def empirical_ntk_ntk_vps(
    func: Callable[..., Any], params: Any, x1: Any, x2: Any, compute: str = "full"
) -> Any:
    """Compute the same kernel as `empirical_ntk_jacobian_contraction`, by the same route.

    Args:
        func: `func(params, sample)` gives one sample's O outputs.
        params: The tensors to differentiate by, in any nest of tuples, lists and dicts.
        x1: N samples, as a tensor or a nest of tensors with one row per sample.
        x2: M samples. If they equal x1, only one triangle is computed.
        compute: `full` (N, M, O, O); `trace` (N, M), a sum over outputs; or `diagonal` (N, M, O).

    Returns:
        The kernel, detached, in the shape that `compute` names.

    >>> import torch
    >>> from ntkit.compat.torch_func import empirical_ntk_ntk_vps
    >>> x, w = torch.ones(5, 1), torch.ones(3, 1)
    >>> empirical_ntk_ntk_vps(lambda w, x: w @ x, w, x, x[:4]).shape
    torch.Size([5, 4, 3, 3])
    """
    return empirical_ntk_jacobian_contraction(func, params, x1, x2, compute)
