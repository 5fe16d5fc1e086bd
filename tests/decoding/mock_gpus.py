"""Pretend GPUs for any build of torch: tensors that say `cuda:N`, hold CPU data, and refuse to mix as CUDA's do.

They show where tensors lie and how often they cross to and from the host, and nothing about speed. `pretend()` changes
torch for good, so it belongs in a process of its own.
"""

import contextlib
import ctypes
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from accelerate import hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
WAIT_FOR_A_SIZE = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}
crossings = Counter()  # of "up" and "down"


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


class _Gpus(TorchDispatchMode):
    """Also catches operations that make a tensor on a GPU from none that lies there."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


def _compute(operation, args, kwargs):
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    sources = [tensor.device for tensor in tensors if isinstance(tensor, GpuTensor)]
    target = kwargs.get("device") or next(iter(sources), CPU)
    if not sources and target.type != "cuda":
        return operation(*args, **kwargs)
    on_host = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor) and tensor.dim()]
    if operation is aten.copy_.default:
        target = args[0].device
    elif len(set(sources)) > 1 or (sources and on_host and operation not in TAKE_HOST_INDICES):
        raise RuntimeError(f"{operation} got tensors on {sorted({str(tensor.device) for tensor in tensors})}")
    crossings["up"] += len(on_host) * (target.type == "cuda")
    crossings["down"] += bool(sources) and (target == CPU or operation in WAIT_FOR_A_SIZE)
    held, options = tree_map_only(GpuTensor, lambda tensor: tensor.held, (args, kwargs))
    result = operation(*held, **{**options, **({"device": CPU} if "device" in options else {})})
    if held and result is held[0] and operation._schema.is_mutable and args[0].shape == result.shape:
        return args[0]
    gpu = torch.device("cuda", target.index or 0)
    return result if target == CPU else tree_map_only(torch.Tensor, lambda tensor: GpuTensor(tensor, gpu), result)


@contextlib.contextmanager
def pretend():
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]  # CUDA's device guard is missing or needs a driver, and the CPU's does nothing
    torch._C._set_only_lift_cpu_tensors(True)
    generator, attention = torch.Generator, torch.nn.functional.scaled_dot_product_attention

    class HostGenerator(generator):
        def __new__(cls, device="cpu"):
            return generator()

    def attend(query, keys, values, attn_mask=None, **options):
        parts = [part for part in (query, keys, values, attn_mask) if part is not None]
        assert len({part.device for part in parts}) == 1, "attention got tensors on several devices"
        if not isinstance(query, GpuTensor):
            return attention(*parts, **options)
        return GpuTensor(attention(*(part.held for part in parts), **options), query.device)

    of_memory = ("memory_reserved", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")
    nothing = dict.fromkeys(("_lazy_init", "is_current_stream_capturing", *of_memory), lambda *_: 0)
    with (
        mock.patch.multiple(torch.cuda, mem_get_info=lambda _: (1 << 30, 1 << 30), **nothing),
        mock.patch.object(torch, "Generator", HostGenerator),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attend),
        _Gpus(),
        torch.no_grad(),
    ):
        yield


def spread(model, second, count):
    """Put the modules named in `second` on the last GPU, with accelerate's own hooks as a real load attaches them."""
    blocks = {}

    def put(name, module, gpu):
        gpu = count - 1 if name in second else gpu
        if (
            name
            and not any(part.startswith(f"{name}.") for part in second)
            and not any(name.startswith(f"{b}.") for b in blocks)
        ):
            blocks[name] = f"cuda:{gpu}"
        for held in (module._parameters, module._buffers):
            held.update(
                {key: GpuTensor(t.detach(), torch.device("cuda", gpu)) for key, t in held.items() if t is not None}
            )
        for child, part in module.named_children():
            put(f"{name}.{child}".lstrip("."), part, gpu)

    put("", model, 0)
    if count > 1:
        with mock.patch.object(hooks, "set_module_tensor_to_device"):  # they are there already
            hooks.attach_align_device_hook_on_blocks(
                model,
                {**blocks, "": "cuda:0"},
                dict.fromkeys(blocks, False),
                skip_keys=model._skip_keys_device_placement,
            )
