"""Sets up each library's call for a problem, as its maker recommends."""

from collections.abc import Callable, Sequence
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

import einsmith
from einsmith.bench.generators.attention import AttentionProgram, attention_call
from einsmith.bench.generators.chains import best_path
from einsmith.bench.peers import OURS, Setting, is_chain
from einsmith.bench.plain_c import LoopsInC, c_call
from einsmith.bench.problems import result_shape
from einsmith.frontends.convolution import Pass
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import AnyProblem, Layer
from einsmith.frontends.problem import Problem
from einsmith.ir.dtypes import Array, as_dtype
from einsmith.ir.layouts import Layout
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS, NumpyTarget
from einsmith.runtime.convolutions import run_pass
from einsmith.runtime.cpu.numpy_executor import on_numpy

TimedCall = Callable[..., Any]


def call_for(
    peer: str, problem: AnyProblem, operands: Sequence[Any], dtype: str, setting: Setting
) -> TimedCall:
    """Returns a call that needs no arguments, and whose result may have any layout."""
    if peer == "torch":
        return _torch_call(problem, operands, dtype)
    if peer == "c":
        assert isinstance(problem, LoopsInC)
        return c_call(problem, operands, dtype)
    if isinstance(problem, Problem):
        return _einsum_call(peer, problem, operands, setting)
    if runtime_call := {"onnxruntime": _onnxruntime_call, "ncnn": _ncnn_call}.get(peer):
        assert isinstance(problem, Layer)
        return runtime_call(problem, operands, setting.threads)
    if peer == OURS:
        return _our_call(problem, operands, dtype, setting)
    return _numpy_call(problem, operands)


def _einsum_call(
    peer: str, problem: Problem, operands: Sequence[Any], setting: Setting
) -> TimedCall:
    text, order = problem.text, "C" if len(operands) == 1 else None
    if peer == "tblis":
        import pytblis

        shape, dtype = result_shape(problem), operands[0].dtype
        return lambda: pytblis.einsum(text, *operands, out=np.empty(shape, dtype))
    if peer == "jax":
        return _jax_call(problem, operands)
    if peer == "numpy" and is_chain(problem):
        return _along_best_path(problem, operands)
    calls: dict[str, TimedCall] = {
        OURS: partial(einsmith.einsum, text, *operands, order=order, precision=setting.precision),
        "numpy": partial(np.einsum, text, *operands, optimize=True),
        "numpy-plain": partial(np.einsum, text, *operands, order="C"),
        "blas": partial(np.matmul, *operands),
    }
    return calls[peer]


def _along_best_path(problem: Problem, operands: Sequence[Any]) -> TimedCall:
    """The path is found, and its steps are worked out, before any call is timed."""
    import opt_einsum

    path, _ = best_path(problem)
    steps = opt_einsum.contract_expression(problem.text, *problem.shapes, optimize=path)
    return partial(steps, *operands)


def _jax_call(problem: Problem, operands: Sequence[Array]) -> TimedCall:
    import jax

    arrays, path = jax.device_put(list(operands)), best_path(problem)[0]
    function = jax.jit(partial(jax.numpy.einsum, problem.text, optimize=path))
    compiled = function.lower(*arrays).compile()
    return lambda: compiled(*arrays).block_until_ready()


def _our_call(
    problem: Layer | Formula, operands: Sequence[Any], dtype: str, setting: Setting
) -> TimedCall:
    target, precision = "cuda" if setting.on_gpu else "cpu", setting.precision
    if isinstance(problem, Layer) and not setting.constant_weights:
        (first, second), bias = operands[:2], operands[2] if problem.has_bias else None
        is_last = problem.has_channels_last(problem.which.tensors[-1])
        return lambda: run_pass(
            problem.which, problem.convolution, first, second, bias, precision, is_last
        )
    options: dict[str, Any] = {"dtype": dtype, "target": target, "precision": precision}
    if isinstance(problem, Formula):
        kernel = einsmith.compile(problem.text, problem.sizes, shapes=problem.shapes, **options)
        named = dict(zip(problem.workload(as_dtype(dtype)).inputs, operands, strict=True))
        return lambda: kernel(**named)

    workload, names = problem.workload(as_dtype(dtype)), problem.which.tensors
    named = {
        name: x.reshape(workload.shapes[name]) for name, x in zip(names, operands, strict=False)
    }
    kernel = einsmith.compile(
        workload.text, workload.sizes, constants={"w": named.pop("w")}, **options
    )
    shape = problem.convolution.shape(names[-1])
    if problem.which is Pass.FORWARD:
        return lambda: kernel(**named).reshape(shape)
    return lambda: kernel(**named, x=np.zeros(workload.shapes["x"], dtype)).reshape(shape)


def _numpy_call(problem: Layer | Formula, operands: Sequence[Array]) -> TimedCall:
    """Returns a call of `numpy.einsum` on sliding windows."""
    workload = problem.workload(operands[0].dtype)
    given = {
        name: x.reshape(workload.shapes[name])
        for name, x in zip(workload.inputs, operands, strict=True)
    }
    layouts = {name: Layout(x.shape, x.strides, x.dtype) for name, x in given.items()}
    plan = make_plan(workload, layouts, NumpyTarget(), ALWAYS_KERNELS)
    (output,) = workload.program.outputs
    run, (shape, _, dtype) = on_numpy(plan).run, plan.layouts[output]

    def call() -> Array:
        result = given[output] if output in given else np.empty(shape, dtype)
        run(*{**given, output: result}.values())
        # A layer's workload has its groups as an axis of their own.
        if isinstance(problem, Layer):
            return result.reshape(problem.convolution.shape(problem.which.tensors[-1]))
        return result

    return call


def _torch_call(problem: AnyProblem, operands: Sequence[Any], dtype: str) -> TimedCall:
    import torch

    from einsmith.bench.on_torch import program_call

    tensors = list(map(torch.as_tensor, operands))
    if isinstance(problem, Problem):
        if is_chain(problem):
            return _along_best_path(problem, tensors)
        return partial(torch.einsum, problem.text, *tensors)
    if isinstance(problem, AttentionProgram):
        return attention_call(problem, tensors)
    if isinstance(problem, Formula):
        return program_call(problem.workload(as_dtype(dtype)), tensors)
    set_up = _complex_convolution if tensors[0].is_complex() else _torch_convolution
    call = set_up(problem, tensors)
    # PyTorch chooses the layout of its result, which is not always the one asked for.
    is_last = problem.has_channels_last(problem.which.tensors[-1])
    return (lambda: _laid_out(call(), is_last)) if problem.other_layout else call


def _laid_out(tensor: Any, channels_last: bool) -> Any:
    if channels_last:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()


def _complex_convolution(layer: Layer, tensors: Sequence[Any]) -> TimedCall:
    """Returns a call that makes three real convolutions, as `torch.conv2d` itself does."""
    import torch

    def call() -> Any:
        (a, b), (c, d) = ((x.real, x.imag) for x in tensors[:2])
        pairs = (a, c), (b, d), (a + b, c + d)
        ac, bd, both = (_torch_convolution(layer, (*pair, None))() for pair in pairs)
        result = torch.complex(ac - bd, both - ac - bd)
        return result + tensors[2].view(-1, *[1] * (result.ndim - 2)) if layer.has_bias else result

    return call


def _torch_convolution(layer: Layer, tensors: Sequence[Any]) -> TimedCall:
    import torch

    convolution, (first, second) = layer.convolution, tensors[:2]
    bias = tensors[2] if layer.has_bias else None
    before = [pads[0] for pads in convolution.padding]
    common = (convolution.stride, before, convolution.dilation)
    zeros, groups = [0] * len(before), convolution.groups
    if layer.which is Pass.FORWARD:
        return lambda: torch.convolution(first, second, bias, *common, False, zeros, groups)
    if layer.text != "conv" and layer.which is Pass.INPUT_GRAD:
        more = [low - high for low, high in convolution.padding]
        return lambda: torch.convolution(first, second, bias, *common, True, more, groups)
    written = layer.which.tensors[-1]
    like = _laid_out(first.new_empty(convolution.shape(written)), layer.has_channels_last(written))
    x, w = (like, second) if written == "x" else (second, like)
    wanted = [written == "x", written == "w", False]
    backward = torch.ops.aten.convolution_backward
    at = wanted.index(True)
    return lambda: backward(first, x, w, None, *common, False, zeros, groups, wanted)[at]


def _onnxruntime_call(layer: Layer, operands: Sequence[Array], threads: int) -> TimedCall:
    """Returns a call that runs a model of one node, whose weights are constant."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    convolution, (x, w) = layer.convolution, operands
    before = [pads[0] for pads in convolution.padding]
    more = {"output_padding": [low - high for low, high in convolution.padding]}
    node = helper.make_node(
        "Conv" if layer.text == "conv" else "ConvTranspose",
        ["x", "w"],
        ["y"],
        strides=convolution.stride,
        dilations=convolution.dilation,
        pads=before * 2,
        group=convolution.groups,
        **({} if layer.text == "conv" else more),
    )
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", x.shape), ("y", None))
    ]
    graph = helper.make_graph([node], "layer", *ends, [numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[0]


def _ncnn_call(layer: Layer, operands: Sequence[Array], threads: int) -> TimedCall:
    """Returns a call that runs a network of one layer on each image."""
    import ncnn

    own, (x, w) = layer.convolution, operands
    # The numbers are those of ncnn's docs/developer-guide/operators.md.
    along = {(11, 1): own.window, (12, 2): own.dilation, (13, 3): own.stride}
    along |= {(14, 4): tuple(before for before, _ in own.padding)}
    settings = [f"{key}={n}" for keys, x in along.items() for key, n in zip(keys, x, strict=True)]
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.load_param_mem(
        f"7767517\n2 2\nInput x 0 1 x 0={own.image[1]} 1={own.image[0]} 2={own.channels}\n"
        f"Convolution y 1 1 x y 0={own.filters} 6={w.size} {' '.join(settings)}\n"
    )
    with NamedTemporaryFile() as weights:
        weights.write(bytes(4) + w.tobytes())  # A tag of zeros stands for float32.
        weights.flush()
        net.load_model(weights.name)
    images = [ncnn.Mat(image) for image in x]

    def run(image: Any) -> Any:
        extractor = net.create_extractor()
        extractor.input("x", image)
        return extractor.extract("y")[1]

    return lambda: list(map(run, images))
