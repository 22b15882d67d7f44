"""Writes `.tflite` files, seeded random ones too, and runs them in TFLite Micro itself."""

import math

import numpy as np
import pytest

from einsmith.models.tflite.reader import read_tflite

flatbuffers = pytest.importorskip("flatbuffers")
runtime = pytest.importorskip("tflite_micro").runtime
schema = pytest.importorskip("tflite_micro.tensorflow.lite.micro.python.schema_py_generated")
pytest.importorskip("tflite")


def inputs_for(path, count=6):
    """Returns rows that are loud and quiet by turns."""
    rng, parts = np.random.default_rng(0), []
    for port in read_tflite(path, []).inputs:
        limits = np.iinfo(port.dtype)
        loud = rng.integers(limits.min, limits.max, (count, port.size), endpoint=True)
        loud[1::2] = loud[1::2] // 8 + port.zero_point * 7 // 8
        parts.append(loud.clip(limits.min, limits.max))
    return np.hstack(parts)


def reference(path, rows):
    """Runs the rows in turn. Each holds all the inputs end to end, or all the outputs."""
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=1 << 24)
    graph, outputs = schema.Model.GetRootAs(path.read_bytes()).Subgraphs(0), []
    ports = [interpreter.get_input_details(at) for at in range(graph.InputsLength())]
    for row in rows:
        parts = np.split(row.ravel(), np.cumsum([math.prod(x["shape"]) for x in ports])[:-1])
        for at, (part, port) in enumerate(zip(parts, ports, strict=True)):
            interpreter.set_input(part.astype(port["dtype"]).reshape(port["shape"]), at)
        interpreter.invoke()
        given = (interpreter.get_output(at) for at in range(graph.OutputsLength()))
        outputs.append(np.concatenate([x.ravel() for x in given]))
    return np.array(outputs)


class Model:
    """Its methods take and give the indices of tensors. What they are not told, they draw."""

    def __init__(self, seed=0, kind="INT8"):
        self.rng, self.kind, self.called = np.random.default_rng(seed), kind, []
        self.gain = 256 if kind == "INT16" else 1  # Its levels are so many times finer.
        self.tensors, self.operators, self.codes, self.buffers = [], [], [], [schema.BufferT()]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, x):
        return list(self.tensors[x].shape)

    def numbers(self, x):
        found = self.tensors[x].quantization
        return found.scale[0], found.zeroPoint[0]

    def tensor(self, shape, scale=None, zero_point=0, kind=None, values=None, axis=0):
        tensor, kind = schema.TensorT(), kind or self.kind
        tensor.name, tensor.shape = f"t{len(self.tensors)} */", [int(x) for x in shape]
        tensor.type = getattr(schema.TensorType, kind)
        if scale is not None:
            numbers = tensor.quantization = schema.QuantizationParametersT()
            numbers.scale, numbers.quantizedDimension = np.ravel(scale).tolist(), axis
            numbers.zeroPoint = [int(zero_point)] * len(numbers.scale)
        if values is not None:
            tensor.buffer = len(self.buffers)
            self.buffers.append(schema.BufferT())
            self.buffers[-1].data = np.frombuffer(np.array(values, kind.lower()).tobytes(), "u1")
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def levels(self, shape, scale=0.05, **options):
        zero_point = self.pick(-128, 0, *self.rng.integers(-90, 90, 3))
        zero_point *= self.kind == "INT8"
        return self.tensor(shape, scale * self.rng.uniform(0.6, 1.6), zero_point, **options)

    def first(self, shape):
        return self.levels(shape, 0.05 / self.gain)

    def constant(self, shape):
        values = self.rng.integers(-128 * self.gain, 128 * self.gain, shape)
        return self.levels(shape, 0.05 / self.gain, values=values)

    def like(self, x, shape):
        return self.tensor(shape, *self.numbers(x))

    def indices(self, values):
        return self.tensor(np.shape(values), kind="INT32", values=values)

    def node(self, kind, inputs, output, table=None, **options):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.inputs = len(self.codes), inputs
        operator.outputs = np.ravel(output).tolist()
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")()
            vars(operator.builtinOptions).update(options)
        self.codes.append(code)
        self.operators.append(operator)
        return output

    def leave_open(self, x, *axes):
        """Stores extents as the converter does those that depend on an open batch."""
        tensor = self.tensors[x]
        tensor.shapeSignature = [-1 if at in axes else n for at, n in enumerate(tensor.shape)]
        tensor.shape = np.abs(tensor.shapeSignature).tolist()

    def subgraph(self, first=(), last=()):
        graph = schema.SubGraphT()
        graph.tensors, graph.operators = self.tensors, self.operators
        graph.inputs, graph.outputs = np.ravel(first).tolist(), np.ravel(last).tolist()
        return graph

    def save(self, path, first, last):
        model, builder = schema.ModelT(), flatbuffers.Builder()
        model.version, model.subgraphs = 3, [self.subgraph(first, last), *self.called]
        model.operatorCodes, model.buffers = self.codes, self.buffers
        builder.Finish(model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 1, 2, 3)}

    def window(self, x, dilates):
        taps, strides = self.rng.choice([1, 2, 3, 3, 5], 2), self.rng.choice([1, 1, 1, 2, 3], 2)
        gaps = self.rng.choice([1, 1, 1, 2], 2) if dilates else np.ones(2, int)
        extents, spans = np.array(self.shape(x)[1:3]), (taps - 1) * gaps + 1
        is_valid = int((spans <= extents).all() and self.pick(0, 0, 1))
        outputs = -(-(extents - is_valid * (spans - 1)) // strides)
        options = {"padding": is_valid, "strideH": strides[0], "strideW": strides[1]}
        options |= {"dilationHFactor": gaps[0], "dilationWFactor": gaps[1]}
        return taps, outputs, options | self.activation()

    def parameters(self, x, shape, axis, per_channel=True, gain=1):
        """Weights, a bias, and a scale that suits their sums."""
        filters, scale = shape[axis], self.numbers(x)[0]
        length = math.prod(shape) // filters
        scales = self.rng.uniform(0.3, 1.5, filters if per_channel else 1) / 100 / length**0.5
        weights, bias = self.rng.integers(-127, 128, shape), self.rng.integers(-4000, 4000, filters)
        if (
            per_channel and self.pick(0, 0, 1) and self.kind == "INT8"
        ):  # Training leaves such dead channels.
            dead = self.rng.integers(filters, size=filters // 2 + 1)
            scales[dead], bias[dead] = 1e-9, self.rng.choice([-1, 1], len(dead)) << 30
        stored = self.tensor(shape, scales, 0, "INT8", weights, axis)
        kind = "INT32" if self.kind == "INT8" else "INT64" if axis else self.pick("INT32", "INT64")
        bias = self.tensor([filters], scales * scale, 0, kind, bias * self.gain)
        return [x, stored, bias], scale / gain

    def convolution(self, x, filters=None, groups=1, gain=1):
        taps, outputs, options = self.window(x, dilates=True)
        filters = filters or self.pick(1, 3, 4, 6, 8, 12, 16)
        shape = [filters, *taps, self.shape(x)[3] // groups]
        inputs, scale = self.parameters(x, shape, 0, gain=gain)
        output = self.levels([self.shape(x)[0], *outputs, filters], scale)
        return self.node("CONV_2D", inputs, output, "Conv2D", **options)

    def depthwise(self, x):
        taps, outputs, options = self.window(x, dilates=True)
        repeats = self.pick(1, 1, 1, 2, 3) if self.shape(x)[3] < 20 else 1
        filters, options["depthMultiplier"] = repeats * self.shape(x)[3], repeats
        inputs, scale = self.parameters(x, [1, *taps, filters], 3)
        output = self.levels([self.shape(x)[0], *outputs, filters], scale)
        return self.node("DEPTHWISE_CONV_2D", inputs, output, "DepthwiseConv2D", **options)

    def same_convolution(self, x, kind):
        """Gives a result of the shape and the scale of `x`."""
        shape, taps, is_dense = self.shape(x), self.pick(1, 3), kind == "CONV_2D"
        weights = [shape[3] if is_dense else 1, taps, taps, shape[3]]
        inputs, _ = self.parameters(x, weights, 0 if is_dense else 3)
        options = {"strideH": 1, "strideW": 1, "depthMultiplier": 1}
        table = "Conv2D" if is_dense else "DepthwiseConv2D"
        return self.node(kind, inputs, self.like(x, shape), table, **options)

    def dense(self, x, filters=None):
        shape, filters = self.shape(x), filters or self.pick(5, 7, 10, 16, 37)
        length = self.pick(math.prod(shape), shape[3])
        inputs, scale = self.parameters(x, [filters, length], 0, per_channel=self.pick(0, 1))
        inputs[2] = self.pick(-1, inputs[2], inputs[2])
        rows = math.prod(shape) // length
        output = self.levels([rows, filters], scale)
        self.node("FULLY_CONNECTED", inputs, output, "FullyConnected", **self.activation())
        return self.reshape(output, [1, rows, 1, filters])

    def reshape(self, x, shape):
        return self.node("RESHAPE", [x, self.indices(shape)], self.like(x, shape))

    def pool(self, x):
        (height, width), outputs, options = self.window(x, dilates=False)
        kind = self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        output = self.like(x, [self.shape(x)[0], *outputs, self.shape(x)[3]])
        options |= {"filterHeight": height, "filterWidth": width}
        return self.node(kind, [x], output, "Pool2D", **options)

    def reduce(self, x):
        axes, kind = self.pick([1, 2], [1], [-1], [2]), self.pick("MEAN", "SUM", "REDUCE_MAX")
        kind = "MEAN" if (kind, self.kind) == ("REDUCE_MAX", "INT16") else kind
        shape = np.zeros(self.shape(x)).sum(tuple(axes), keepdims=True).shape
        scale = self.numbers(x)[0] * (8 if kind == "SUM" else 1)
        is_alike = kind == "REDUCE_MAX" or (kind == "MEAN" and self.pick(0, 1))
        output = self.like(x, shape) if is_alike else self.levels(shape, scale)
        return self.node(kind, [x, self.indices(axes)], output, "Reducer", keepDims=True)

    def arithmetic(self, x):
        shape, kind = self.shape(x), self.pick("ADD", "SUB", "MUL")
        constant = self.pick([1], shape[3:], shape)
        other = self.pick(
            lambda: self.constant(constant),
            lambda: self.function(x),
            lambda: self.reduce(x),
            lambda: x,
        )()
        a, b = self.numbers(x)[0], self.numbers(other)[0]
        output = self.levels(shape, 100 * self.gain * a * b if kind == "MUL" else a + b)
        inputs = self.pick([x, other], [other, x])
        return self.node(kind, inputs, output, kind.title(), **self.activation())

    def function(self, x, kind=None):
        kind = kind or self.pick(*(x for x in FUNCTIONS if self.gain == 1 or x != "HARD_SWISH"))
        shape, table = self.shape(x), {"LEAKY_RELU": "LeakyRelu", "SOFTMAX": "Softmax"}.get(kind)
        fixed = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
        fixed = dict.fromkeys(fixed, (2**-15, 0)) if self.kind == "INT16" else fixed
        fixed |= {"LOG_SOFTMAX": (1 / 16, 127), "L2_NORMALIZATION": (1 / 128, 0)}
        fixed["RELU6"] = self.numbers(x)
        scale = self.numbers(x)[0]
        output = self.tensor(shape, *fixed[kind]) if kind in fixed else self.levels(shape, scale)
        return self.node(kind, [x], output, table, alpha=0.2, beta=self.pick(1.0, 0.7))

    def pad(self, x):
        widths = np.vstack([[0, 0], self.rng.integers(0, 3, (3, 2))])
        kind, inputs = self.pick("PAD", "PADV2"), [x, self.indices(widths)]
        inputs += [self.tensor([1], *self.numbers(x), values=[17])] * (kind == "PADV2")
        return self.node(kind, inputs, self.like(x, widths.sum(axis=1) + self.shape(x)))

    def concatenation(self, x):
        axis, shape = self.pick(1, 2, -1), self.shape(x)
        inputs = [x, self.slice(x, axis % 4), x][: self.pick(2, 3)]
        shape[axis] = sum(self.shape(part)[axis] for part in inputs)
        return self.node("CONCATENATION", inputs, self.like(x, shape), "Concatenation", axis=axis)

    def slice(self, x, axis=None):
        axis, shape, step = axis or self.pick(1, 2, 3), self.shape(x), self.pick(0, 1, 2, -1)
        starts, ends, steps = [0] * 4, list(shape), [1] * 4
        starts[axis], steps[axis] = shape[axis] // 3, step or 1
        shape[axis] = len(range(shape[axis])[starts[axis] :: step or 1])
        if not step:
            inputs = [x, self.indices(starts), self.indices(shape)]
            return self.node("SLICE", inputs, self.like(x, shape))
        inputs = [x, *map(self.indices, (starts, ends, steps))]
        output = self.like(x, shape)
        return self.node("STRIDED_SLICE", inputs, output, "StridedSlice", endMask=1 << axis)

    def transpose(self, x):
        order = [0, *self.rng.permutation([1, 2, 3])]
        output = self.like(x, [self.shape(x)[axis] for axis in order])
        return self.node("TRANSPOSE", [x, self.indices(order)], output)

    def transposed_convolution(self, x):
        taps, strides, is_valid = (
            self.rng.integers(1, 6, 2),
            self.rng.integers(1, 4, 2),
            self.pick(0, 1),
        )
        extents = self.shape(x)[1:3] * strides + is_valid * np.maximum(taps - strides, 0)
        shape = [1, *extents, self.pick(1, 4, 6)]
        (_, weights, bias), scale = self.parameters(x, [shape[3], *taps, self.shape(x)[3]], 0)
        inputs = [self.indices(shape), weights, x, *[bias] * (self.kind == "INT8")]
        options = {"padding": is_valid, "strideH": strides[0], "strideW": strides[1]}
        output = self.levels(shape, scale)
        return self.node("TRANSPOSE_CONV", inputs, output, "TransposeConv", **options)

    def matrix_product(self, x):
        flips, shape = (
            {"adjX": self.pick(False, True), "adjY": self.pick(False, True)},
            self.shape(x),
        )
        rows, depth = shape[2:][:: -1 if flips["adjX"] else 1]
        other = self.constant(
            [*self.pick([], [shape[1]]), *[depth, 4][:: -1 if flips["adjY"] else 1]]
        )
        other = self.pick(other, self.function(other, "LEAKY_RELU"))
        scale = 200 * self.gain * self.numbers(x)[0] * self.numbers(other)[0]
        output = self.levels([*shape[:2], rows, 4], scale)
        return self.node("BATCH_MATMUL", [x, other], output, "BatchMatMul", **flips)

    def comparison(self, x):
        kind, shape = self.pick("MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE", "PRELU"), self.shape(x)
        other, (scale, _) = self.constant(self.pick(shape, shape[3:])), self.numbers(x)
        if kind == "PRELU":
            other = self.tensor(shape[3:], 0.01, 3, "INT8", self.rng.integers(-128, 128, shape[3]))
        if kind.startswith("M"):
            self.tensors[other].quantization = self.tensors[x].quantization
            return self.node(kind, [x, other], self.like(x, shape))
        return self.node(
            kind, [x, other], self.levels(shape, scale * (1 if kind == "PRELU" else 9))
        )

    def extreme(self, x):
        kind, axis = self.pick("ARG_MAX", "ARG_MIN", "REDUCE_MIN"), self.pick(0, 1, 2, 3)
        inputs, shape = [x, self.indices([axis])], np.delete(self.shape(x), axis)
        if kind == "REDUCE_MIN":
            return self.node(kind, inputs, self.like(x, shape), "Reducer")
        return self.node(kind, inputs, self.tensor(shape, kind="INT32"))

    def resize(self, x):
        count, height, width, channels = self.shape(x)
        sizes = self.pick([2 * height, 3 * width], *self.rng.integers(1, 20, (2, 2)))
        kind, table = self.pick(*RESIZES[: 1 + (self.kind == "INT8")])
        options = self.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
        output = self.like(x, [count, *sizes, channels])
        return self.node(kind, [x, self.indices(sizes)], output, table, **options)

    def split(self, x):
        kind, shape, axis = self.pick("SPLIT", "SPLIT_V", "UNPACK"), self.shape(x), 2
        sizes = {
            "SPLIT": [shape[2] // 2] * 2,
            "SPLIT_V": [1, shape[2] - 1],
            "UNPACK": [1] * shape[2],
        }
        shapes = [[*shape[:2], *[size] * (kind != "UNPACK"), shape[3]] for size in sizes[kind]]
        parts = [self.like(x, each) for each in shapes]
        if kind == "UNPACK":
            self.node(kind, [x], parts, "Unpack", num=len(parts), axis=axis)
            output = self.like(x, [1, 2, *shapes[0][1:]])
            return self.node("PACK", parts[:-3:-1], output, "Pack", valuesCount=2, axis=1)
        if kind == "SPLIT":
            return self.node(kind, [self.indices(axis), x], parts, "Split", numSplits=2)[1]
        inputs = [x, self.indices(sizes[kind]), self.indices(axis)]
        return self.node(kind, inputs, parts, "SplitV", numSplits=2)[1]

    def mirror(self, x):
        if self.pick(0, 1):
            return self.node("REVERSE_V2", [x, self.indices([1, 2])], self.like(x, self.shape(x)))
        widths = np.vstack([[0, 0], self.rng.integers(0, 3, (3, 2))])
        output = self.like(x, widths.sum(axis=1) + self.shape(x))
        return self.node(
            "MIRROR_PAD", [x, self.indices(widths)], output, "MirrorPad", mode=self.pick(0, 1)
        )

    def blocks(self, x):
        count, height, width, channels = self.shape(x)
        deep = self.like(x, [count, height // 2, width // 2, 4 * channels])
        self.node("SPACE_TO_DEPTH", [x], deep, "SpaceToDepth", blockSize=2)
        flipped = self.node("REVERSE_V2", [deep, self.indices([3])], self.like(x, self.shape(deep)))
        output = self.like(x, self.shape(x))
        return self.node("DEPTH_TO_SPACE", [flipped], output, "DepthToSpace", blockSize=2)

    def variable(self, *arguments):
        index = self.tensor(*arguments)
        self.tensors[index].isVariable = True
        return index

    def matrix(self, shape, scale, kind="INT8"):
        most = np.iinfo(kind.lower()).max
        values = self.rng.integers(-most, most, shape, endpoint=True)
        return self.tensor(shape, scale * self.rng.uniform(0.6, 1.6) / most, 0, kind, values)

    def lstm(self, x):
        (*outer, length), units, is_time_major = self.shape(x), self.pick(3, 8), self.pick(0, 1)
        numbers = 2**-7 / self.gain * 0.98, self.pick(0, -4) * (self.kind == "INT8")
        weights = [self.matrix([units, n], s) for n, s in [(length, 0.3)] * 4 + [(units, 1)] * 4]
        kind = "INT32" if self.kind == "INT8" else "INT64"
        values = self.rng.integers(-9000, 9000, (4, units)) * self.gain
        biases = [self.tensor([units], 1e-4, 0, kind, each) for each in values]
        shape = [outer[is_time_major], units]
        state = (
            self.variable(shape, *numbers),
            self.variable(shape, 2.0 ** self.pick(-14, -12, -9), 0, "INT16"),
        )
        inputs = [x, *weights, -1, -1, -1, *biases, -1, -1, *state, -1, -1, -1, -1]
        options = {
            "fusedActivationFunction": 4,
            "cellClip": self.pick(0, 1.5, 10),
            "timeMajor": is_time_major,
        }
        kind, table = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
        return self.node(kind, inputs, self.tensor([*outer, units], *numbers), table, **options)

    def svdf(self, x):
        (batch, length), (rank, memory), units = self.shape(x), self.rng.integers(1, 5, 2), 5
        kind, scale, zero_point = self.pick(("INT8", 0.05, -50), ("INT16", 2e-4, 0))
        features = self.matrix([units * rank, length], 0.3)
        weights = self.matrix([units * rank, memory], 0.3, kind)
        values = self.rng.integers(-4000, 4000, units)
        bias = self.tensor([units], scale * self.numbers(weights)[0], 0, "INT32", values)
        state = self.variable([batch, units * rank * memory], scale, zero_point, kind)
        options = {"rank": rank, "fusedActivationFunction": 1}
        inputs = [x, features, weights, bias, state]
        return self.node("SVDF", inputs, self.levels([batch, units]), "SVDF", **options)

    def handle(self, name):
        output = self.tensor([], kind="RESOURCE")
        return self.node("VAR_HANDLE", [], output, "VarHandle", container="", sharedName=name)

    def initialise(self, name, shape, numbers, kind):
        """Has CALL_ONCE give a variable random values."""
        main, values = (self.tensors, self.operators), self.rng.integers(-3, 4, shape)
        self.tensors, self.operators = [], []
        self.node(
            "ASSIGN_VARIABLE", [self.handle(name), self.tensor(shape, *numbers, kind, values)], []
        )
        self.called.append(self.subgraph())
        self.tensors, self.operators = main
        self.node("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=len(self.called))

    def stream(self, x):
        """Filters the last few rows, which a variable holds."""
        name, shape, is_float = f"v{len(self.tensors)}", self.shape(x), self.pick(0, 0, 1)
        is_float = is_float and self.tensors[x].quantization
        numbers, kind = ((None, 0), "FLOAT32") if is_float else (self.numbers(x), self.kind)
        kept, whole = ([1, rows, *shape[2:]] for rows in (3, 3 + shape[1]))
        self.initialise(name, kept, numbers, kind)
        handle = self.handle(name)
        past = self.node("READ_VARIABLE", [handle], self.tensor(kept, *numbers, kind))
        past = self.node("QUANTIZE", [past], self.like(x, kept)) if is_float else past
        rows = self.node("CONCATENATION", [past, x], self.like(x, whole), "Concatenation", axis=1)
        inputs = [rows, self.indices([0, shape[1], 0, 0]), self.indices(kept)]
        last = self.node("SLICE", inputs, self.like(x, kept))
        last = self.node("DEQUANTIZE", [last], self.tensor(kept, kind=kind)) if is_float else last
        self.node("ASSIGN_VARIABLE", [handle, last], [])
        return self.convolution(rows, 4)


FUNCTIONS = ["LOGISTIC", "TANH", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "QUANTIZE", "SOFTMAX"]
RESIZES = [
    ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    ("RESIZE_BILINEAR", "ResizeBilinear"),
]
PRODUCTS = ["convolution", "depthwise", "dense"]
OTHERS = ["pool", "reduce", "arithmetic", "function", "pad", "concatenation", "slice", "transpose"]


def random_model(path, seed):
    """Saves short branches from one input, joined so that no later layer hides an error."""
    model = Model(seed)
    extents = model.rng.integers(1, model.pick(8, 14, 40)), model.rng.integers(1, 14)
    first, ends = model.levels([1, *extents, model.pick(1, 3, 4, 8, 10, 16)]), []
    for branch in range(model.pick(1, 4)):
        x = getattr(model, PRODUCTS[(seed + branch) % 3])(first)
        for kind in model.pick(*PRODUCTS), OTHERS[(seed * 3 + branch) % 8], model.pick(*PRODUCTS):
            x = getattr(model, kind)(x) if model.pick(0, 1, 1) or kind in OTHERS else x
        ends.append(model.reshape(x, [math.prod(model.shape(x))]))
    if len(ends) == 1:
        return model.save(path, first, ends[0])
    ends = [model.node("QUANTIZE", [x], model.tensor(model.shape(x), 0.03, 5)) for x in ends]
    last = model.like(ends[0], [sum(model.shape(x)[0] for x in ends)])
    return model.save(path, first, model.node("CONCATENATION", ends, last, "Concatenation"))
