"""These are experiments on the kernel. Each returns a `Study`, and writes nothing.

They work in float64, and take these arguments. `paper` has fixed networks, and takes the last four.

- `activations` names the built-in ones to compare. `s` applies to each, but beside others ReLU
  keeps s = 1. `init` and `bias` are as for `ntkit.MLP`.
- `model` replaces the built-in networks. It is a module, or a function that returns one. A function
  is given those of `input_dim`, `width` and `s` that it has arguments for, under a seeded state.
- `seeds` is how many times to repeat each run, with seeds counted up from `seed`.
- `device` is by default a GPU, if there is one.
- `progress` is as for `ntkit.ntk`.
- `cache` is a mapping, such as a `shelve`, that keeps finished runs, so that a sweep can resume.

>>> study = scaling(samples=[8, 16, 32], input_dim=20, widths=[20], seeds=2)
>>> len(study.runs), sorted(study.summary["exponents"])
(12, ['cos', 'relu'])
"""

from ntkit.studies._assumptions import assumptions
from ntkit.studies._drift import drift
from ntkit.studies._frequency import frequency
from ntkit.studies._memorization import memorization
from ntkit.studies._paper import paper
from ntkit.studies._scaling import scaling
from ntkit.studies.runs import Study

__all__ = ["Study", "assumptions", "drift", "frequency", "memorization", "paper", "scaling"]
