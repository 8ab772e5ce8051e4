"""A device that is not the CPU, with real numbers: torch's spare backend over host memory.

Like a GPU it refuses to mix its tensors with the host's, and asserts where CUDA's kernels do. It
counts its memory, and each time that the host would wait for it. Importing this changes torch for
good, by private API, so it is only done in a process of its own.
"""

import functools
import sys
import weakref
from dataclasses import dataclass

import torch
import torch._dynamo  # before anything is patched, since it looks at what torch has
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("second", Backend())
DEVICE, HOST = torch.device("second", 0), torch.device("cpu")
aten = torch.ops.aten
HOST_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These take some of their arguments from the host on CUDA too.
MIXING = {"copy_", "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_pack_padded_sequence"}
# The host needs their result, or its size.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
# What CUDA's kernels assert: the argument, a test of it, and the text that they print.
ASSERTIONS = {
    "binary_cross_entropy": (
        0,
        lambda x: (x >= 0) & (x <= 1),
        "input_val >= zero && input_val <= one",
    ),
    "multinomial": (
        0,
        lambda x: x.isfinite() & (x >= 0),
        "probability tensor contains either `inf`, `nan` or element < 0",
    ),
    "bernoulli_": (1, lambda p: torch.as_tensor((p >= 0) & (p <= 1)), "0 <= p4 && p4 <= 1"),
    "poisson": (0, lambda rates: rates >= 0, "lambda >= 0"),
    "nll_loss_forward": (1, lambda labels: labels < 10**6, "t >= 0 && t < n_classes"),
}
# They have a kernel for every device at once, which asks the device for more than this one has.
COMPOSITE = {"abs", "clone", "copy_", "isinf", "all", "any", "stack", "zeros", "ones", "full"}
COMPOSITE |= {"convolution", "convolution_backward"}


@dataclass
class Meter:
    waits: int = 0
    allocated: int = 0
    peak: int = 0
    asserted: bool = False


meter = Meter()


def is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def on_host(value):
    """The same memory, as a tensor that the CPU's kernels take."""
    if isinstance(value, torch.device):
        return HOST
    if not is_here(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    view = torch.empty(0, dtype=value.dtype)
    return view.set_(
        value.untyped_storage().host, value.storage_offset(), value.shape, value.stride()
    )


def adopt(tensor, source):
    """Make a tensor of this device hold the memory of one that a CPU's kernel made."""
    host = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    meter.allocated += host.nbytes()
    meter.peak = max(meter.peak, meter.allocated)
    weakref.finalize(storage, release, host.nbytes())
    layout = source.storage_offset(), source.shape, source.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(HOST_KERNEL, tensor, storage, *layout)


def release(size):
    meter.allocated -= size


def on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    tensor = torch._C._acc.create_empty_tensor(value.shape, value.dtype)
    return adopt(tensor, value) if value.numel() else tensor


def check(name, args, tensors):
    if meter.asserted:
        raise RuntimeError("CUDA error: device-side assert triggered")
    strangers = [t for t in tensors if not is_here(t) and (t.dim() or name in ("cat", "stack"))]
    if strangers and any(map(is_here, tensors)) and name not in MIXING:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name == "_pack_padded_sequence" and is_here(args[1]):
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    crosses = name == "copy_" and is_here(args[0]) != is_here(args[1])
    meter.waits += name in WAITING or (crosses and not any(args[2:]))
    if name in ASSERTIONS:
        position, holds, text = ASSERTIONS[name]
        if not holds(on_host(args[position])).all():
            said = (
                f"Kernel.cu:1: {name}: block: [0,0,0], thread: [0,0,0] Assertion `{text}` failed."
            )
            print(said, file=sys.__stderr__, flush=True)
            meter.asserted = True
            check(name, args, tensors)


def kernel(operation, *args, **kwargs):
    given = tree_leaves((args, kwargs))
    name = operation.overloadpacket.__name__
    check(name, args, [each for each in given if isinstance(each, torch.Tensor)])
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    with torch.no_grad():
        result = operation(*host_args, **host_kwargs)
    if name == "_pack_padded_sequence":
        return on_device(result[0]), result[1]
    if not operation._schema.is_mutable:
        return tree_map(on_device, result)
    owners = {}
    for ours, theirs in zip(given, tree_leaves((host_args, host_kwargs)), strict=True):
        if isinstance(ours, torch.Tensor):
            owners[id(theirs)] = ours
            if is_here(ours) and ours.shape != theirs.shape and theirs.numel():  # it was resized
                adopt(ours, theirs)
    return tree_map(
        lambda each: owners[id(each)] if id(each) in owners else on_device(each), result
    )


library = torch.library.Library("aten", "IMPL")
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
for full_name in torch._C._dispatch_get_all_op_names():
    space, _, name = full_name.partition("::")
    base, _, overload = name.partition(".")
    needed = has_kernel(full_name, "CPU") or base in COMPOSITE | {"_pack_padded_sequence"}
    if space == "aten" and needed and not has_kernel(full_name, "CompositeImplicitAutograd"):
        operation = getattr(getattr(aten, base), overload or "default")
        # A view changes only a tensor's description, which is the same on any device.
        if operation.is_view or base in ("set_", "as_strided_"):
            library.impl(name, functools.partial(operation.redispatch, HOST_KERNEL), "PrivateUse1")
        else:
            library.impl(name, functools.partial(kernel, operation), "PrivateUse1")


def autocast(operation, to_half, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE.type) if to_half else torch.float32
    cast = [each.to(dtype) if is_here(each) and each.is_floating_point() else each for each in args]
    with torch.autocast(DEVICE.type, enabled=False):
        return operation(*cast, **kwargs)


# Enough of CUDA's lists for the tests' models.
everything = torch.library.Library("_", "IMPL")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in ("linear", "matmul", "layer_norm", "nll_loss", "mse_loss"):
    rule = functools.partial(autocast, getattr(aten, name).default, name in ("linear", "matmul"))
    library.impl(name, rule, "AutocastPrivateUse1")


def set_data(tensor, values):
    """Torch lets `weight.data = ...` cross between the CPU and CUDA, and to no other device."""
    if tensor.device == values.device:
        torch._C.TensorBase.data.__set__(tensor, values)
    else:
        torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad))


torch.Tensor.data = property(torch._C.TensorBase.data.__get__, set_data)
torch._has_compatible_shallow_copy_type = lambda one, other: True
