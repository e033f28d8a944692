"""An out-of-tree device, `toy`, that importing this module adds to torch.

Like Apple's mps, it has no float64, and its tensors' memory cannot be reached by address. Each
holds a CPU tensor. Its `neg` has a bug: it takes its input as contiguous.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")

aten = torch.ops.aten


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("toy has only 32 bits")
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device="toy:0")
        tensor.host = host
        return tensor

    def numpy(self, force=False):
        return self.host.numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _on_host(operator, *args, **(kwargs or {}))


def _on_host(operator, *args, **kwargs):
    def unwrapped(value):
        if isinstance(value, ToyTensor):
            return value.host
        if isinstance(value, torch.Tensor) and value.ndim and operator is not aten.copy_.default:
            raise RuntimeError(f"{operator} got tensors on toy and on {value.device}")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    inner, keywords = pytree.tree_map(unwrapped, (args, kwargs))
    if operator is aten.neg.default:
        inner = [inner[0].as_strided([inner[0].numel()], [1]).view(inner[0].shape)]
    result = operator(*inner, **keywords)
    if kwargs.get("device") == torch.device("cpu"):
        return result
    wrapped = pytree.tree_map_only(torch.Tensor, ToyTensor, result)
    return return_and_correct_aliasing(operator, args, kwargs, wrapped)


_library = torch.library.Library("aten", "IMPL")
for _factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _library.impl(_factory, lambda *a, _f=_factory, **k: _on_host(_f, *a, **k), "PrivateUse1")
