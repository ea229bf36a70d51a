"""Damages models and rule files: their bytes, their words, or their structure."""

import re
from copy import deepcopy

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

from featurize.features import FEATURES
from opgraph.onnx_io.shape_rules import SHAPE_RULES
from opgraph.ops.table import OPS
from rule_export.language.ast import CLASSES, PLACEHOLDERS, REWRITES

INTEGERS = (
    0,
    0,
    1,
    1,
    -1,
    -1,
    2,
    -2,
    3,
    5,
    7,
    64,
    -100,
    2**16,
    2**31 - 1,
    -(2**31),
    2**33,
    2**62,
    2**63 - 1,
    -(2**63),
)
FLOATS = (0.0, -0.0, -1.0, 0.3, 2.0, 1e-45, 3e38, float("inf"), float("-inf"), float("nan"))
TEXTS = (
    "",
    " ",
    "\0",
    "é€😀",
    "a/../b",
    "*/ #",
    '"\\',
    "%s{0}",
    "x" * 5000,
    "ai.onnx",
    "com.microsoft",
    "N + 1",
)
OP_NAMES = sorted({*SHAPE_RULES, *OPS, *(schema.name for schema in onnx.defs.get_all_schemas())})

_NUMBER_WORDS = (*map(str, (*INTEGERS, *FLOATS)), "1e999", "1e-999", "9" * 400, ".", "0x10", "1_0")
_RULE_WORDS = (
    *(*FEATURES, *OPS, *CLASSES, *PLACEHOLDERS, *REWRITES),
    *("rule", "for", "cpu", "cuda", "pattern", "guard", "and", "evidence", "range", "gain", "at", "weight"),
    *("KiB", "%", "us", "axes=[]", "axis=inf", "to=f16", "perm=[1,0]", '"\\ud800"', '"\\u0000"', "format 1"),
)
_MARKS = (*'(){}[]<>,;="#\\\0\x1b\ufeff', "->", "||", "..", "==", "!=", ">=")
_TOKEN = re.compile(r'"[^"\n]*"|-?[0-9][0-9.]*|\w+|[=!<>|-]+|\s+|.')


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 2, 8, 100))
        match rng.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = rng.randbytes(length)
            case 3:
                data[at:at] = data[at : at + length] * rng.choice((1, 1, 1000))
            case _:
                data[at : at + 1] = [rng.choice((0, 1, 2, 7, 127, 255, rng.randrange(256)))]
    return bytes(data)


def damaged_words(text, rng, is_rules):
    """Mostly a word for another of its sort, so that the text still parses."""
    tokens = _TOKEN.findall(text)
    places = [at for at, token in enumerate(tokens) if not token.isspace()]
    names = [token for token in tokens if token.isidentifier()]
    for at in rng.choices(places, k=rng.choice((1, 1, 1, 2, 3))):
        token = tokens[at]
        if rng.random() < 0.25:
            repeated = "".join(tokens[at : at + rng.randint(1, 8)]) * rng.choice((2, 70, 3000))
            tokens[at] = rng.choice(("", rng.choice(_MARKS), rng.choice(TEXTS), repeated + token))
        elif token.isidentifier():
            sorts = [sort for sort in (FEATURES, OPS, CLASSES, REWRITES) if token in sort]
            tokens[at] = rng.choice(
                list(rng.choice([*sorts, *sorts, names, _RULE_WORDS if is_rules else OP_NAMES]))
            )
        elif re.match("-?[0-9]", token):
            tokens[at] = rng.choice(_NUMBER_WORDS)
    return "".join(tokens).encode()


def damaged_structure(model, rng):
    """Still a protobuf message, with a few fields changed, added or dropped."""
    model = deepcopy(model)
    for _ in range(rng.randint(1, 3)):
        by_sort = {}
        for message in _messages(model):
            by_sort.setdefault(type(message), []).append(message)
        names = [name for node in by_sort.get(onnx.NodeProto, ()) for name in (*node.input, *node.output)]
        sorts = [sort for sort in by_sort for _ in range(_WEIGHTS.get(sort, 1))]
        message = rng.choice(by_sort[rng.choice(sorts)])
        if isinstance(message, onnx.NodeProto) and rng.random() < 0.4:
            _change_op(message, rng)
        elif isinstance(message, onnx.TensorProto) and rng.random() < 0.6:
            _change_tensor(message, rng)
        else:
            _change_field(message, rng, names or ["x"])
    return model.SerializeToString()


_WEIGHTS = {
    onnx.NodeProto: 5,
    onnx.AttributeProto: 6,
    onnx.TensorProto: 6,
    onnx.TensorShapeProto.Dimension: 4,
}


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _messages(inner)


def _change_op(node, rng):
    """Another op, or an attribute that the op may well have."""
    attrs = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if not attrs or rng.random() < 0.4:
        node.domain, _, node.op_type = rng.choice(OP_NAMES).rpartition(":")
        return
    name = rng.choice(sorted(attrs))
    values = {
        "INT": rng.choice(INTEGERS),
        "INTS": rng.choices(INTEGERS, k=rng.choice((1, 2, 2, 4))),
        "FLOAT": rng.choice(FLOATS),
        "FLOATS": rng.choices(FLOATS, k=rng.choice((1, 4))),
    }
    kept = [attr for attr in node.attribute if attr.name != name]
    node.ClearField("attribute")
    value = values.get(attrs[name].type.name, rng.choice(TEXTS))
    node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])


def _change_tensor(tensor, rng):
    """Another value in it, or its values moved out to a file that may not be one."""
    if rng.random() < 0.25:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        places = ("absent", "damaged.onnx", ".", "../x", *TEXTS)
        tensor.external_data.add(key="location", value=rng.choice(places))
        tensor.external_data.add(key=rng.choice(("offset", "length")), value=rng.choice(_NUMBER_WORDS))
        return
    if tensor.data_location or tensor.data_type not in (onnx.TensorProto.INT64, onnx.TensorProto.FLOAT):
        return
    try:
        array = onnx.numpy_helper.to_array(tensor).copy()
        array.flat[rng.randrange(array.size)] = rng.choice(INTEGERS if array.dtype == np.int64 else FLOATS)
    except ValueError:  # It is empty, or already damaged.
        return
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _change_field(message, rng, names):
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if rng.random() < 0.12:
        message.ClearField(field.name)
    elif not field.is_repeated:
        value.SetInParent() if field.message_type else setattr(
            message, field.name, _scalar(field, rng, names)
        )
    elif not value:
        value.add() if field.message_type else value.append(_scalar(field, rng, names))
    elif (choice := rng.random()) < 0.25:
        del value[rng.randrange(len(value))]
    elif choice < 0.5 or field.message_type:
        value.extend([value[rng.randrange(len(value))]] * rng.choice((1, 1, 1, 70)))
    else:
        value[rng.randrange(len(value))] = _scalar(field, rng, names)


def _scalar(field, rng, names):
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return rng.choice(names if rng.random() < 0.6 else TEXTS)
        case FieldDescriptor.TYPE_BYTES:
            return rng.randbytes(rng.choice((0, 1, 4, 8, 16)))
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return rng.choice(FLOATS)
        case FieldDescriptor.TYPE_ENUM:
            return rng.choice(field.enum_type.values).number
        case FieldDescriptor.TYPE_INT32:
            return rng.randrange(-1, 32)
        case FieldDescriptor.TYPE_UINT64:
            return abs(rng.choice(INTEGERS))
    return rng.choice(INTEGERS)
