"""Runs one ONNX operator as a model of its own, on ONNX Runtime's CPU provider."""

import os
from typing import Any

import numpy as np
from onnx import defs, helper, numpy_helper

from fuzzer.refs.rounding import Array

# The uploader starts with the import, so `disable_telemetry_events` alone would come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

onnxruntime.disable_telemetry_events()  # for a process that had imported it already

_NEWEST_OPSET = 26
_FATAL = 4  # a lesser message is in the exception too


def run_node(
    operator: str,
    *inputs: Array | None,
    outputs: int = 1,
    constants: bool = False,
    domain: str = "",
    **attributes: Any,
) -> Any:
    """None leaves an optional input out. With `constants`, all inputs but the first are
    initializers, as a model's weights are: those get packed, and reach other kernels."""
    given = {f"input{i}": array for i, array in enumerate(inputs) if array is not None}
    _refuse_narrowed(attributes, given["input0"])
    fed = {"input0": given["input0"]} if constants else given
    names = [f"input{i}" if array is not None else "" for i, array in enumerate(inputs)]
    while not names[-1]:  # as exporters write it
        names.pop()
    results = [f"output{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in given.items() if name not in fed],
    )
    # An operator that is defined by others, as Swish is, may be known only in its own opset.
    version = defs.get_schema("Identity" if domain else operator, _NEWEST_OPSET).since_version
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", version)])
    model.opset_import.extend([helper.make_opsetid(domain, 1)] * bool(domain))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # there is a worker for each core
    options.log_severity_level = _FATAL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        returned = session.run(None, fed)
    except NoKernel as error:
        raise NotImplementedError(str(error)) from None
    return returned if outputs > 1 else returned[0]


def _refuse_narrowed(attributes: dict[str, Any], first: Array) -> None:
    for name, value in attributes.items():
        is_narrowed = isinstance(value, float) and float(np.float32(value)) != value
        if is_narrowed and first.dtype == np.float64:
            raise NotImplementedError(f"an ONNX attribute is a float32, and {name} is not")
