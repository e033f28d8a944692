"""The private names of torch that ulpfuzz rests on. Any release of torch may drop one."""

from importlib.metadata import version
from pkgutil import resolve_name

from fuzzer.refs.errors import InputError

NEWEST_TESTED = "2.14"

# Not those of Dynamo, Inductor and oneDNN: importing them is slow, and few runs need them.
NAMES = (
    "torch:_C._current_graph_task_id",
    "torch:_C._get_fp32_precision_getter",
    "torch:_C._set_fp32_precision_setter",
    "torch:_C.TensorBase",
    "torch:_GLOBAL_DEVICE_CONTEXT",
    "torch:_convert_weight_to_int4pack_for_cpu",
    "torch:_grouped_mm",
    "torch:_int_mm",
    "torch:_scaled_mm",
    "torch:_weight_int4pack_mm_for_cpu",
    "torch:_weight_int8pack_mm",
    "torch:ops.aten._to_copy.default",
    "torch:_ops",
    "torch:Tensor._version",
    "torch:cuda._sleep",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._python_dispatch:_get_current_dispatch_mode",
)


def require_private_names() -> None:
    for name in NAMES:
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            raise InputError(
                f"torch {version('torch')} has no {name.replace(':', '.')}, which ulpfuzz needs; "
                f"install a torch from 2.11 to {NEWEST_TESTED}"
            ) from None
