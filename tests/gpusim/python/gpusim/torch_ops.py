"""Runs torch's own CUDA ops as its CPU ones, since its wheels hold no PTX for them."""

import warnings
from functools import partial
from numbers import Number

import torch
from torch import Tensor

from gpusim.on_host import leaves, run_on_host

LAUNCH_NO_KERNEL = {
    *("_local_scalar_dense", "_pin_memory", "_reshape_alias", "as_strided", "empty"),
    *("empty_strided", "is_pinned", "is_set_to", "record_stream", "resize_", "set_", "unfold"),
    *("view", "view_as_complex", "view_as_real"),
}
TAKE_CPU_TENSORS = {"copy_", "index", "_index_put_impl_", "index_put_", "_foreach_copy_"}

_library = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for op in _cuda_ops():
            _library.impl(op, partial(_run, op), "CUDA")
    # These would start cuBLAS or cuDNN.
    torch.cuda.current_blas_handle = lambda: 0
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False


def _cuda_ops():
    yield torch.ops.aten.copy_.default  # which has one kernel for every device
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        namespace, _, name = full_name.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or base in LAUNCH_NO_KERNEL or not has_kernel("CUDA"):
            continue
        if has_kernel("CPU") or not has_kernel("CompositeImplicitAutograd"):
            yield getattr(getattr(torch.ops.aten, base), overload or "default")


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    tensors = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
    if name not in TAKE_CPU_TENSORS and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    return run_on_host(op, _on_cpu(op, args), *args, **kwargs)


def _on_cpu(op, args):
    if op.overloadpacket.__name__ in ("mm", "bmm") and op._overloadname.startswith("dtype"):
        return _product_as
    # A number that torch had wrapped as a tensor arrives bare, and may need another overload.
    types = (argument.type for argument in op._schema.arguments)
    pairs = zip(types, args, strict=False)
    is_unwrapped = any(isinstance(t, torch.TensorType) and isinstance(x, Number) for t, x in pairs)
    return op.overloadpacket if is_unwrapped else op


def _product_as(a, b, dtype, out=None):
    """These overloads have no CPU kernel."""
    return torch.matmul(a.float(), b.float()).to(dtype)
