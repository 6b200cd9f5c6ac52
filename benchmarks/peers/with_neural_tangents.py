"""Serves neural-tangents' three implementations, jitted, with `vmap_axes=0`."""

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from serve import serve

# Up to this many samples, one call is fastest. Above, `nt.batch` keeps it within memory.
_BATCH = 4096


def prepare(method: str, problem: Mapping[str, Any]) -> Callable[[], Any]:
    # This subpackage would import TensorFlow.
    sys.modules["neural_tangents.experimental"] = types.ModuleType("experimental")
    import jax
    import neural_tangents as nt

    jax.config.update("jax_enable_x64", problem["x1"].dtype == "float64")
    activation = {"sin": jax.numpy.sin, "relu": jax.nn.relu}[problem["activation"]]

    def net(layers: Any, h: Any) -> Any:
        for weight, bias in layers[:-1]:  # With `h @ W.T`, implementation 3 is far slower.
            h = activation(problem["s"] * (h @ weight + bias))
        return h @ layers[-1][0] + layers[-1][1]

    outputs = len(problem["layers"][-1][1])
    traced = problem["outputs"] == "trace" or outputs == 1
    kernel = nt.empirical_ntk_fn(
        net, trace_axes=(-1,) if traced else (), vmap_axes=0, implementation=int(method[-1])
    )
    layers = jax.device_put([(weight.T.copy(), bias) for weight, bias in problem["layers"]])
    x1, x2 = jax.device_put((problem["x1"], problem["x2"]))

    def summed(x1: Any, x2: Any, layers: Any) -> Any:
        return kernel(x1, x2, layers) * (outputs if traced else 1)  # Its trace is a mean.

    if len(x1) > _BATCH:
        call = nt.batch(jax.jit(summed), _BATCH, device_count=0)
        call(x1[:_BATCH], x1[:_BATCH], layers).block_until_ready()  # Compiles a block.
    else:
        call = jax.jit(summed).lower(x1, x2, layers).compile()
    return lambda: call(x1, x2, layers).block_until_ready()


if __name__ == "__main__":
    serve(prepare)
