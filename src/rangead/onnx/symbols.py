"""Arrays that write ONNX nodes instead of computing, so that the rule needs no second copy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The opset from which a reduction takes its axes as an input.
AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMax": 18, "ReduceMean": 18}
# A triangular matrix of this many entries is multiplied in so many blocks; more gained nothing.
BLOCKS, WORTH_BLOCKS = 4, 2**18


def _binary(op: str, swap: bool = False, result: Any = None) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        operands = self.xp.alike(self, other)
        return self.xp.node(op, *(operands[::-1] if swap else operands), dtype=result)

    return apply


def _unary(op: str, result: Any = None) -> Callable[[Any, Symbol], Symbol]:
    return lambda self, value: self.node(op, value, dtype=result)


class Symbol:
    """A value of the graph, with the operators that the rule uses."""

    __array_ufunc__ = None  # so that `array * symbol` comes here

    def __init__(self, xp: Builder, name: str, dtype: Any, constant: np.ndarray | None = None) -> None:
        self.xp, self.name, self.dtype, self.constant = xp, name, np.dtype(dtype), constant

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __pow__ = _binary("Pow")
    __gt__, __ge__ = _binary("Greater", result=bool), _binary("GreaterOrEqual", result=bool)
    __lt__, __le__ = _binary("Less", result=bool), _binary("LessOrEqual", result=bool)
    __eq__: Any = _binary("Equal", result=bool)
    __and__, __or__ = _binary("And"), _binary("Or")

    def __matmul__(self, other: Any) -> Symbol:
        """A large constant matrix goes in blocks of columns, without the zeros under each block."""
        matrix = other.constant if isinstance(other, Symbol) else None
        if matrix is None or matrix.size < WORTH_BLOCKS:
            return self.xp.node("MatMul", *self.xp.alike(self, other))
        products = []
        for block in np.array_split(matrix, BLOCKS, axis=1):
            used = 1 + int(np.nonzero(block)[0].max(initial=0))
            products.append(self.xp.node("MatMul", self[:, :used], self.xp.constant(block[:used])))
        return self.xp.concatenate(products, axis=1)

    def __floordiv__(self, other: Any) -> Symbol:
        return self.xp.node("Floor", self / other)

    def __mod__(self, other: Any) -> Symbol:
        return self - self // other * other

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __neg__(self) -> Symbol:
        return self.xp.node("Neg", self)

    def __abs__(self) -> Symbol:
        return self.xp.node("Abs", self)

    def __invert__(self) -> Symbol:
        return self.xp.node("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("A graph cannot branch on a value.")

    def __getitem__(self, index: Any) -> Symbol:
        """`table[rows]`, `vector[:, None]`, `matrix[:, columns]` and `matrix[:, start:stop]`."""
        if not isinstance(index, tuple):
            return self.xp.node("Gather", self, index)
        if index[1] is None:
            return self.xp.node("Unsqueeze", self, [1])
        if not isinstance(index[1], slice):
            return self.xp.node("Gather", self, index[1], axis=1)
        stop = 2**62 if index[1].stop is None else index[1].stop
        return self.xp.node("Slice", self, [index[1].start or 0], [stop], [1])


class Builder:
    """Appends nodes to a model. It is also the `xp` namespace for its symbols."""

    float32, int64 = np.float32, np.int64
    log, exp, sqrt, tanh = _unary("Log"), _unary("Exp"), _unary("Sqrt"), _unary("Tanh")
    isnan = _unary("IsNaN", bool)

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.opset = opset_of(model) or 0
        self.written: dict[Any, str] = {}  # so that equal constants and nodes are written once
        named = (*self.graph.input, *self.graph.initializer)
        self.taken = {value.name for value in named} | {name for node in self.graph.node for name in node.output}

    def free_name(self, wanted: str | None = None) -> str:
        name = wanted or f"rangead/{len(self.taken)}"
        while name in self.taken:
            name = f"rangead_{name}"
        self.taken.add(name)
        return name

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Symbol:
        self.taken.add(name)
        self.graph.input.append(helper.make_tensor_value_info(name, _code(dtype), shape))
        return Symbol(self, name, dtype)

    def output(self, wanted: str, value: Symbol, shape: Sequence[int | str | None] | None) -> str:
        name = self.free_name(wanted)
        self.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, _code(value.dtype), shape))
        return name

    def constant(self, value: Any, dtype: Any = None) -> Symbol:
        array = np.asarray(value, dtype)
        key = array.dtype, array.shape, content_of(array)
        if key not in self.written:
            self.written[key] = self.free_name()
            self.graph.initializer.append(numpy_helper.from_array(array, self.written[key]))
        return Symbol(self, self.written[key], array.dtype, array)

    def node(self, op: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Symbol:
        """Inputs that are not symbols are whole numbers: shapes, axes and indices."""
        symbols = [x if isinstance(x, Symbol) else self.constant(x, np.int64) for x in inputs]
        names = [symbol.name for symbol in symbols]
        key = (op, *names, str(attributes))
        if key not in self.written:
            self.written[key] = self.free_name()
            self.graph.node.append(helper.make_node(op, names, [self.written[key]], **attributes))
        return Symbol(self, self.written[key], dtype or symbols[0].dtype)

    def alike(self, *values: Any) -> list[Symbol]:
        """The values in one type: that of the first symbol that is not boolean."""
        types = [value.dtype for value in values if isinstance(value, Symbol)]
        dtype = next((found for found in types if found.kind != "b"), types[0] if types else np.float32)
        return [self.asarray(value, dtype) for value in values]

    def asarray(self, value: Any, dtype: Any) -> Symbol:
        if not isinstance(value, Symbol):
            return self.constant(value, dtype)
        return value if value.dtype == dtype else self.node("Cast", value, dtype=dtype, to=_code(dtype))

    def where(self, condition: Any, first: Any, second: Any) -> Symbol:
        choices = self.alike(first, second)
        return self.node("Where", self.asarray(condition, bool), *choices, dtype=choices[0].dtype)

    def reshape(self, value: Symbol, shape: Sequence[Any]) -> Symbol:
        """A size is a number, or a symbol of one entry."""
        sizes = [self.asarray(size if isinstance(size, Symbol) else [size], np.int64) for size in shape]
        return self.node("Reshape", value, self.concatenate(sizes, axis=0))

    def shape(self, value: Symbol, rank: int) -> list[Symbol]:
        """In floats, on which all operators work."""
        sizes = self.asarray(self.node("Shape", value, dtype=np.int64), np.float32)
        return [self.node("Slice", sizes, [axis], [axis + 1]) for axis in range(rank)]

    def steps(self, count: Any) -> Symbol:
        limit = self.node("Squeeze", count) if isinstance(count, Symbol) else count
        return self.node("Range", *(self.asarray(end, np.float32) for end in (0, limit, 1)))

    def maximum(self, first: Symbol, second: Any) -> Symbol:
        return self.node("Max", *self.alike(first, second))

    def minimum(self, first: Symbol, second: Any) -> Symbol:
        return self.node("Min", *self.alike(first, second))

    def sin(self, value: Symbol) -> Symbol:
        return self.asarray(self.node("Sin", self.asarray(value, np.float32)), value.dtype)

    def cos(self, value: Symbol) -> Symbol:
        return self.sin(value + np.pi / 2)

    def reduce(self, op: str, value: Symbol, axis: int) -> Symbol:
        if self.opset >= AXES_AS_INPUT[op]:
            return self.node(op, value, [axis], keepdims=0)
        return self.node(op, value, axes=[axis], keepdims=0)

    def sum(self, value: Symbol, axis: int) -> Symbol:
        return self.reduce("ReduceSum", value, axis)

    def mean(self, value: Symbol, axis: int) -> Symbol:
        return self.reduce("ReduceMean", value, axis)

    def amax(self, value: Symbol, axis: int) -> Symbol:
        return self.reduce("ReduceMax", value, axis)

    def argmax(self, value: Symbol, axis: int) -> Symbol:
        return self.node("ArgMax", value, dtype=np.int64, axis=axis, keepdims=0)

    def concatenate(self, values: Sequence[Symbol], axis: int) -> Symbol:
        return self.node("Concat", *values, axis=axis)

    def stack(self, values: Sequence[Symbol], axis: int) -> Symbol:
        return self.concatenate([self.node("Unsqueeze", value, [axis]) for value in values], axis)

    def searchsorted(self, ordered: Symbol, values: Symbol) -> Symbol:
        """ONNX has none. Compare with the ends of √n blocks, then within the one block left."""
        assert ordered.constant is not None
        side = int(np.sqrt(len(ordered.constant))) + 1
        blocks = np.append(ordered.constant, np.full(side * side - len(ordered.constant), np.inf)).reshape(side, side)
        column = values[:, None]
        whole = self.sum(self.where(column > blocks[:, -1], 1.0, 0.0), axis=1)
        rest = self.constant(blocks, np.float32)[self.asarray(whole, np.int64)]
        return whole * side + self.sum(self.where(column > rest, 1.0, 0.0), axis=1)


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((item.version for item in model.opset_import if item.domain in ("", "ai.onnx")), None)


def content_of(array: np.ndarray) -> bytes:
    """Strings are held by address, so their bytes are not the array's."""
    return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()


def _code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
