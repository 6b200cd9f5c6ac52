"""Communicates between the processes (ranks) that share a kernel, of which there may be one."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ntkit.errors import NTKError, NTKRuntimeError, NTKTypeError, NTKValueError

T = TypeVar("T")


class Ranks:
    """Defines the collective operations, and implements them for a single process."""

    rank, size = 0, 1
    processes: tuple[int, ...] = ()  # Their ranks in the whole job.

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error inside the block, on any rank, raise on all, so that none is left waiting.
        The block itself must not communicate."""
        yield

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def from_first(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor, for results such as an eigenvector's sign that all must share."""
        return tensor

    def gather(self, value: T) -> list[T]:
        return [value]

    def require_alone(self, what: str) -> None:
        if self.size > 1:
            raise NTKValueError(f"{what} needs the whole kernel in one process, without group=.")

    def require_same(self, value: object, message: str) -> None:
        if any(theirs != value for theirs in self.gather(value)):
            raise NTKValueError(message)

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right`, summed over every rank's rows."""
        return self.sum(left.mT @ right)

    def norms(self, columns: Tensor) -> Tensor:
        return self.sum(columns.square().sum(0)).sqrt()


ALONE = Ranks()


# If one of gloo's threads were the last to hold a collective, it would need the GIL to free its
# tensors. `destroy_process_group` can join that thread while it holds the GIL, and would then hang.
_LAST_WORK: list[object] = []


class _Group(Ranks):
    def __init__(self, group: Any) -> None:
        # Held weakly, so that destroying the group ends its threads. Those of gloo abort the
        # process if they are still at work when Python exits.
        self._reference = weakref.ref(group)
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        self.processes = tuple(distributed.get_process_group_ranks(group))
        self._device = _exchange_device(distributed.get_backend_config(group))

    @property
    def _group(self) -> Any:
        if (group := self._reference()) is None:
            raise NTKValueError("Kernel: its process group has been destroyed.")
        return group

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._share(error)
            raise
        self._share(None)

    def sum(self, tensor: Tensor) -> Tensor:
        return self._exchange(distributed.all_reduce, tensor)

    def from_first(self, tensor: Tensor) -> Tensor:
        first = distributed.get_global_rank(self._group, 0)
        return self._exchange(distributed.broadcast, tensor, src=first)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self._contact():
            distributed.all_gather_object(values, value, self._group)
        self.sum(torch.zeros(1, device="cpu"))  # So that the last collective is one that we hold.
        return values

    def _exchange(self, collective: Any, tensor: Tensor, **options: int) -> Tensor:
        own = tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)
        with self._contact():
            work = collective(own, group=self._group, async_op=True, **options)
            work.wait()
        _LAST_WORK[:] = [work]
        return own.to(tensor.device)

    def _share(self, error: Exception | None) -> None:
        if not self.sum(torch.tensor([error is not None], dtype=torch.int32, device="cpu")):
            return
        kind = type(error) if isinstance(error, NTKError) else NTKRuntimeError
        text = str(error) if isinstance(error, NTKError) else f"{type(error).__name__}: {error}"
        faults = self.gather(None if error is None else (kind, text))
        if error is None:
            rank, (kind, text) = next((i, fault) for i, fault in enumerate(faults) if fault)
            raise kind(f"{text} (on rank {rank})")

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            text = str(error).splitlines()[0]
            hint = (
                f" This rank exchanges through {self._device}. NCCL needs a GPU of its own for "
                "each rank, chosen by torch.cuda.set_device."
            )
            raise NTKRuntimeError(
                f"ntk: another rank has stopped, or cannot be reached ({text})."
                + (hint if self._device.type == "cuda" else "")
            ) from error


def _exchange_device(config: str) -> torch.device:
    """Return the host if the group has a backend for it, and otherwise this rank's current GPU.
    `config` is such as "cpu:gloo,cuda:nccl", however the group's backend was named."""
    kinds = [pair.partition(":")[0] for pair in config.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())


def ranks_of(group: object) -> Ranks:
    """Return the ranks of a torch.distributed process group, or `ALONE` for None."""
    if group is None:
        return ALONE
    if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        raise NTKTypeError(
            "Kernel: group must be a torch.distributed process group that has this rank in it, "
            f"such as torch.distributed.group.WORLD, not {type(group).__name__}."
        )
    return _Group(group)
