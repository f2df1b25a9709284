"""``/v2``: the Open Inference Protocol's requests and responses, with binary tensors."""

import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy

from oakum.core.errors import BadRequest
from oakum.http.bodies import read_json, write_json
from oakum.http.errors import JSON, Refusal
from oakum.service.conversion import as_array, cast
from oakum.service.protocol import MOST_PRIORITY

HEADER_LENGTH = "inference-header-content-length"

_NUMBERS = {
    "BOOL": "|b1",
    **{
        f"{name}{8 * size}": numpy.dtype(f"<{letter}{size}").str
        for name, letter in (("UINT", "u"), ("INT", "i"))
        for size in (1, 2, 4, 8)
    },
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_DATATYPES = {dtype: name for name, dtype in _NUMBERS.items()}
_MOST_EMPTY_ROWS = 1 << 20
_LENGTH = struct.Struct("<I")

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]


class _TensorParameters(msgspec.Struct):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=32)]
    datatype: str
    data: list[Any] | None = None
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _Output(msgspec.Struct):
    name: str
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _Parameters(msgspec.Struct):
    priority: Annotated[int, msgspec.Meta(ge=0)] = 0
    timeout: _Count = 0
    binary_data_output: bool = False


class Inference(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)

    @property
    def priority(self) -> int:
        """In the protocol 1 is the highest, and 0 is none."""
        return self.parameters.priority and max(MOST_PRIORITY + 1 - self.parameters.priority, 1)


def read(body: bytes, header_length: str) -> tuple[Inference, dict[str, Any]]:
    """The request, and its inputs by name."""
    if header_length and not (header_length.isdecimal() and int(header_length[:20]) <= len(body)):
        raise BadRequest(
            f"Inference-Header-Content-Length must be a number of bytes, up to the body's {len(body)}."
        )
    end = int(header_length[:20] or len(body))
    try:
        request = msgspec.convert(read_json(body[:end]), Inference)
    except msgspec.ValidationError as error:
        raise BadRequest(f"The body is not an inference request: {error!s:.200}.") from None
    for each in (*request.inputs, *(request.outputs or ())):
        if each.parameters.classification or each.parameters.shared_memory_region:
            raise BadRequest("This server has neither the classification nor the shared memory extension.")
    arrays, rest = {}, memoryview(body)[end:]
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size
        try:
            if tensor.name in arrays:
                raise ValueError("it comes twice")
            if (size is None) == (tensor.data is None):
                raise ValueError("it must have either data or binary_data_size")
            if tensor.datatype not in (*_NUMBERS, "BYTES", "BF16"):
                raise ValueError(f"there is no datatype {tensor.datatype!r:.20}")
            # Whatever walks an array's rows would take time and memory for them, though they hold nothing.
            if 0 in tensor.shape and math.prod(filter(None, tensor.shape)) > _MOST_EMPTY_ROWS:
                raise ValueError(f"it is empty, and its other sizes multiply to more than {_MOST_EMPTY_ROWS}")
            if size is not None and size > len(rest):
                raise ValueError(f"it has {size} bytes, and only {len(rest)} are left in the body")
            flat = _from_json(tensor) if size is None else _from_bytes(tensor, rest[:size])
            arrays[tensor.name], rest = flat.reshape(tensor.shape), rest[size or 0 :]
        except (ValueError, OverflowError) as error:
            raise BadRequest(f"The input {tensor.name!r:.80} cannot be read: {error!s:.200}.") from None
    if rest:
        raise BadRequest(f"The body has {len(rest)} bytes that belong to no input.")
    return request, arrays


def write(request: Inference, result: Any, envelope: dict[str, str]) -> tuple[bytes, str, dict[str, str]]:
    """The body, its type and its headers. A result that is no mapping is the one output."""
    values = (
        {str(name): each for name, each in result.items()} if type(result) is dict else {"output": result}
    )
    outputs, binary = [], []
    for output in request.outputs or map(_Output, values):
        if output.name not in values:
            raise BadRequest(f"There is no output {output.name!r:.80}. The outputs are: {', '.join(values)}.")
        array = _as_tensor(output.name, values[output.name])
        tensor: dict[str, Any] = {
            "name": output.name,
            "datatype": datatype_of(array.dtype.str),
            "shape": list(array.shape),
        }
        is_binary = output.parameters.binary_data
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            binary.append(
                b"".join(_LENGTH.pack(len(each)) + each for each in array.flat)
                if array.dtype.hasobject
                else array.tobytes()
            )
            tensor["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            tensor["data"] = _texts(output.name, array) if array.dtype.hasobject else array.ravel()
        outputs.append(tensor)
    header = write_json({**envelope, "outputs": outputs})
    if not binary:
        return header, JSON, {}
    return b"".join([header, *binary]), "application/octet-stream", {HEADER_LENGTH: str(len(header))}


def datatype_of(dtype: str) -> str:
    return _DATATYPES.get(dtype, "BYTES")


def _from_json(tensor: _Input) -> Any:
    values, count = tensor.data or [], math.prod(tensor.shape)
    while values and all(type(each) is list for each in values):
        values = [each for some in values for each in some]
    if len(values) != count:
        raise ValueError(f"its shape has {count} values, and its data {len(values)}")
    datatype = tensor.datatype
    allowed: set[type] = {str} if datatype == "BYTES" else {bool} if datatype == "BOOL" else {int, float}
    if "INT" in datatype:
        values = [int(each) if type(each) is float and each.is_integer() else each for each in values]
        allowed = {int}
    if wrong := set(map(type, values)) - allowed:
        raise ValueError(f"{datatype} cannot hold a {wrong.pop().__name__}")
    if datatype == "BYTES":
        return _objects([each.encode() for each in values])
    dtype = numpy.dtype(_NUMBERS.get(datatype, "<f4"))
    if (
        dtype.kind in "iu"
        and values
        and not numpy.iinfo(dtype).min <= min(values) <= max(values) <= numpy.iinfo(dtype).max
    ):
        raise ValueError(f"some values do not fit {datatype}")
    return cast(numpy.array(values, float), dtype) if dtype.kind == "f" else numpy.array(values, dtype)


def _from_bytes(tensor: _Input, data: memoryview) -> Any:
    count = math.prod(tensor.shape)
    if tensor.datatype == "BYTES":
        if len(values := list(_split(data))) != count:
            raise ValueError(f"its shape has {count} values, and its bytes {len(values)}")
        return _objects(values)
    dtype = numpy.dtype(_NUMBERS.get(tensor.datatype, "<u2"))
    if count * dtype.itemsize != len(data):
        raise ValueError(f"its shape takes {count * dtype.itemsize} bytes, and it has {len(data)}")
    if tensor.datatype == "BF16":  # NumPy lacks it. It is the upper half of a float32.
        return (numpy.frombuffer(data, dtype).astype("<u4") << 16).view("<f4")
    return numpy.frombuffer(data, "u1") != 0 if tensor.datatype == "BOOL" else numpy.frombuffer(data, dtype)


def _split(data: memoryview) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        begins = start + _LENGTH.size
        if begins > len(data) or (start := begins + _LENGTH.unpack_from(data, start)[0]) > len(data):
            raise ValueError("one of its values is cut short")
        yield bytes(data[begins:start])


def _objects(values: list[bytes]) -> Any:
    return numpy.array(values, object)


def _as_tensor(name: str, value: Any) -> Any:
    """Text and bytes give an array of objects, since NumPy's own kinds would drop zeros from their ends."""
    if type(value) is not numpy.ndarray:
        try:
            objects = numpy.array(value, object)
            if objects.size and all(type(each) in (str, bytes) for each in objects.flat):
                encoded = [each.encode() if type(each) is str else each for each in objects.flat]
                return _objects(encoded).reshape(objects.shape or (1,))
            value = as_array(value)
        except ValueError:  # It is ragged.
            value = numpy.array(None)
    value = value.astype(value.dtype.newbyteorder("<"), copy=False)
    if value.dtype.str not in _DATATYPES:
        raise Refusal(
            500, "NotATensor", f"The output {name!r:.80} is not a tensor. Use /call for this model."
        )
    return value.reshape(value.shape or (1,))


def _texts(name: str, array: Any) -> list[str]:
    try:
        return [each.decode() for each in array.flat]
    except UnicodeDecodeError:
        raise BadRequest(f"The output {name!r:.80} is not text, so ask for it with binary_data.") from None
