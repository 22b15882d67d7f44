"""ONNX models built from shapes alone."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def make_model(nodes, inputs, constants=None, outputs=None, opset=20, **more):
    """`inputs` maps names to shapes, or to example arrays. `constants` maps names to arrays."""

    def declare(name, x):
        if isinstance(x, np.ndarray):
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            return helper.make_tensor_value_info(name, code, x.shape)
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, x)

    graph = helper.make_graph(
        nodes,
        "model",
        [declare(name, x) for name, x in inputs.items()],
        [helper.make_empty_tensor_value_info(x) for x in outputs or nodes[-1].output if x],
        [
            x if isinstance(x, TensorProto) else numpy_helper.from_array(np.asarray(x), name)
            for name, x in (constants or {}).items()
        ],
    )
    versions = {"": opset, "ai.onnx.ml": 1, "com.microsoft": 1, "local": 1}
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10, **more)


def in_runtime(path, rows, output=0):
    """Returns ONNX Runtime's answers, for one row at a time."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    (given,), name = session.get_inputs(), session.get_outputs()[output].name
    shape = [x if isinstance(x, int) else 1 for x in given.shape]
    dtype = {"float": "float32"}.get(given.type[7:-1], given.type[7:-1])
    feeds = ({given.name: row.reshape(shape).astype(dtype)} for row in rows)
    return np.array([np.ravel(session.run([name], x)[0]) for x in feeds])


def external(name, shape, location="absent.data", data_type=TensorProto.FLOAT):
    tensor = TensorProto(name=name, dims=shape, data_type=data_type)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def resnet50(batch="batch"):
    """Builds ResNet-50 v1.5, which strides in the 3x3 convolutions, with batch norms folded."""
    nodes, weights = [], {}

    def add(kind, name, inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def layer(kind, name, x, shape, **attributes):
        own = {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        weights.update({key: external(key, dims) for key, dims in own.items()})
        return add(kind, name, [x, *own], **attributes)

    def conv(name, x, channels, filters, size, stride=1, relu=True):
        shape = (filters, channels, size, size)
        y = layer("Conv", name, x, shape, strides=[stride] * 2, pads=[size // 2] * 4)
        return add("Relu", f"{name}.relu", [y]) if relu else y

    x = conv("conv1", "image", 3, 64, 7, stride=2)
    x = add("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, (blocks, width) in enumerate([(3, 64), (4, 128), (6, 256), (3, 512)], 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = conv(f"{name}.conv1", x, channels, width, 1)
            y = conv(f"{name}.conv2", y, width, width, 3, stride)
            y = conv(f"{name}.conv3", y, width, 4 * width, 1, relu=False)
            if not block:
                x = conv(f"{name}.downsample", x, channels, 4 * width, 1, stride, relu=False)
            x = add("Relu", f"{name}.relu", [add("Add", f"{name}.add", [x, y])])
            channels = 4 * width
    x = add("Flatten", "flatten", [add("GlobalAveragePool", "avgpool", [x])])
    layer("Gemm", "fc", x, (1000, channels), transB=1)
    return make_model(nodes, {"image": (batch, 3, 224, 224)}, weights)
