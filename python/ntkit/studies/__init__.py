"""These are experiments on the kernel. Each works in float64, returns a `Study` and writes nothing.

- `paper` repeats the published figures of arXiv 2402.04783.
- `scaling` measures how λ_min grows with one layer's width.
- `assumptions` measures how the quantities in that paper's proof grow.
- `memorization` counts the random labels that a network can fit.
- `frequency` recommends the activation's frequency s for a signal.
- `drift` follows the kernel through training.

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
