"""A second torch device that computes in host memory and keeps CUDA's rules.

It refuses what CUDA refuses: operands on two devices, a host generator, `.numpy()`. It logs what
CUDA would punish: each wait for the device, and each index out of range, which on a card is an
assertion that ends the context. Registering a device changes torch for the whole process, so only
the tests in `on_device/` import this, in a process of their own.
"""

import functools

import torch
from torch.utils import _pytree as trees
from torch.utils import backend_registration

from second_device import fused
from tools import place

aten = torch.ops.aten

WAITS = []  # The operation, and the place in the source that asked for it.
RANGE_FAULTS = []


class Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU. Tests set `free` to make the card small."""

    free = 2**34

    def get_rng_state(self, device=None):
        return torch.get_rng_state()  # It draws from the host's generator.

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device=None):
        return self.free, self.free

    def memory_reserved(self, device=None):
        return 0

    memory_allocated = memory_reserved


MODULE = Module()
backend_registration._setup_privateuseone_for_python_backend("card", MODULE)
DEVICE = torch.device("card", 0)

_HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = aten.set_.source_Storage_storage_offset

# The host must read a number, or learn the size of the result, before it can go on.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"),
    *("unique_dim", "unique_consecutive", "repeat_interleave", "_linalg_eigh", "_linalg_svd"),
}
_INDEXING = ("index", "_index_put_impl_")  # These alone may take their indices from the host.
# The schema asks for a tensor, and a number that torch has wrapped in one arrives unwrapped.
_TAKE_NUMBERS = {"remainder", "fmod", "copysign", "pow", "xlogy"}
_TAKE_NUMBERS |= {f"bitwise_{name}" for name in ("and", "or", "xor")}


def _copy_flags(to, source):
    torch._C._set_conj(to, source.is_conj())
    torch._C._set_neg(to, source.is_neg())
    return to


def _host_view(tensor):
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _copy_flags(view, tensor)


def _point(tensor, host, storages):
    """Point a device tensor at a host tensor's memory. One that is among `storages` is shared."""
    memory = host.untyped_storage()
    key = memory._cdata, memory.data_ptr(), memory.nbytes()
    if key not in storages:
        storages[key] = torch._C._construct_storage_from_data_pointer(key[1], DEVICE, key[2])
        storages[key].host = memory
    _SET.redispatch(
        _HOST_KEYS, tensor, storages[key], host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def _waits(name, args):
    if name == "copy_":
        return args[0].device != args[1].device
    if name in _INDEXING:
        fills = name != "index" and len(args[1]) == 1 and args[2].numel() == 1  # A masked_fill.
        masks = any(i is not None and i.dtype == torch.bool for i in args[1])
        return (masks and not fills) or any(i is not None and i.is_cpu for i in args[1])
    return name in _WAITING


def _run(op, compute, *args, **kwargs):
    name, writes = op._schema.name.removeprefix("aten::"), op._schema.is_mutable
    storages, originals = {}, {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{name} was given a host generator, at {place()}")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device == DEVICE:
            host, storage = _host_view(value), value.untyped_storage()
            storages[storage.host._cdata, storage.data_ptr(), storage.nbytes()] = storage
            originals[id(host)] = value, host
            return host
        is_index = name in _INDEXING and any(value is index for index in args[1])
        is_number = value.ndim == 0 and not (writes and value is args[0])
        if not (name == "copy_" or is_index or is_number):
            raise RuntimeError(f"{name} was given tensors on two devices, at {place()}")
        return value

    def to_device(value):
        if not isinstance(value, torch.Tensor) or (name == "copy_" and value is args[0]):
            return value
        if writes and id(value) in originals:  # It may have been resized.
            return _point(*originals[id(value)], storages)
        blank = torch._C._acc.create_empty_tensor((0,), value.dtype)
        return _copy_flags(_point(blank, value, storages), value)

    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if _waits(name, args):
            WAITS.append((name, place()))
        given, options = trees.tree_map(to_host, (args, kwargs))
        if name in _TAKE_NUMBERS and not options and not isinstance(given[1], torch.Tensor):
            compute = op.overloadpacket
        try:
            return trees.tree_map(to_device, compute(*given, **options))
        except (IndexError, RuntimeError) as error:
            text = str(error)
            if not text.startswith("Dimension") and any(sign in text for sign in _OUT_OF_RANGE):
                RANGE_FAULTS.append((name, place(), text))
            raise


_OUT_OF_RANGE = ("out of range", "out of bounds", "out of DATA bounds", "in the valid range")
_OUT_OF_RANGE += ("Found an invalid max index", "0 <= idx < num_embeddings")


def _register():
    library, has = (
        torch.library.Library("aten", "IMPL"),
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    for full in torch._C._dispatch_get_all_op_names():
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or name in ("set_", "is_pinned"):
            continue
        native = has(full, "CPU") and not has(full, "CompositeImplicitAutograd")
        if native or name in ("copy_", "convolution", "convolution_backward", *fused.KERNELS):
            op = getattr(getattr(aten, name), overload or "default")
            compute = op if overload else fused.KERNELS.get(name, op)
            library.impl(op, functools.partial(_run, op, compute), "PrivateUse1")
    # As between the host and CUDA, `module.to()` then keeps each parameter's identity.
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    return library


_LIBRARY = _register()  # The kernels last as long as this does.
