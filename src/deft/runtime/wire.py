"""Arrays in msgpack, in each protocol's dialect. Types, shapes and sizes are checked before anything is built."""

import io
import math
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from deft.errors import DeftError, require

MAX_MESSAGE = 64 << 20  # bytes, on the wire and again once its pictures are decoded
MAX_ITEMS = 4096  # in one list or map
MAX_CONTAINERS = 10_000  # in a message; an empty one takes a byte to send and sixty to hold


def unpack(message: object, only_maps: bool = True) -> Any:
    """Reads all three dialects, whose markers do not overlap."""
    room, containers = MAX_MESSAGE, 0

    def count(container: Any) -> Any:
        nonlocal containers
        require(
            (containers := containers + 1) <= MAX_CONTAINERS, f"A message may hold {MAX_CONTAINERS} lists and maps."
        )
        return container

    def build(entry: dict[Any, Any]) -> object:
        nonlocal room
        if b"__ndarray__" in count(entry):
            return _array(entry[b"data"], entry[b"dtype"], entry[b"shape"])
        if b"__npgeneric__" in entry:
            return entry[b"data"]
        if "__ndarray__" in entry or ("__image__" in entry and entry["format"] == "raw"):
            return _array(entry["data"], entry["dtype"], entry["shape"])
        if "__ndarray_class__" in entry:
            return _from_npy(entry["as_npy"])
        if "__image__" in entry:
            image = _picture(entry["data"], room)
            room -= image.nbytes
            return image
        return entry

    require(isinstance(message, bytes), "Messages are binary msgpack, not text.")
    try:
        limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS, "max_ext_len": 0}
        content = msgpack.unpackb(message, object_hook=build, list_hook=count, **limits)
    except DeftError:
        raise
    except Exception as error:  # msgpack, NumPy and Pillow each have several kinds
        raise DeftError(f"The message is malformed: {type(error).__name__} {error!s:.200}") from error
    require(isinstance(content, dict) or not only_maps, "A message is a msgpack map.")
    return content


def _array(data: bytes, dtype: Any, shape: list[int]) -> np.ndarray:
    kind = np.dtype(dtype)
    require(kind.kind in "biuf", f"Arrays hold booleans, integers or floats, not {kind}.")
    is_whole = isinstance(data, bytes) and all(isinstance(side, int) and side >= 0 for side in shape)
    require(is_whole and math.prod(shape) * kind.itemsize == len(data), f"An array's bytes do not fill {shape!s:.60}.")
    return np.frombuffer(data, kind).reshape(shape)


def _from_npy(data: bytes) -> np.ndarray:
    """Not `np.load`, which allocates whatever the header claims."""
    file = io.BytesIO(data)
    is_first = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, is_transposed, dtype = header(file)
    return _array(file.read(), dtype, list(shape[::-1])).T if is_transposed else _array(file.read(), dtype, list(shape))


def _picture(data: bytes, room: int) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
        require(4 * image.width * image.height <= room, f"A message's pictures may decode to {MAX_MESSAGE >> 20} MB.")
        return np.asarray(image)


def _packer(describe: Callable[[np.ndarray], object]) -> Callable[[object], bytes]:
    return lambda content: msgpack.packb(content, default=describe)


def _to_npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


pack_openpi = _packer(lambda x: {b"__ndarray__": True, b"data": x.tobytes(), b"dtype": x.dtype.str, b"shape": x.shape})
pack_vla_eval = _packer(lambda x: {"__ndarray__": True, "data": x.tobytes(), "dtype": x.dtype.str, "shape": x.shape})
pack_rldx = _packer(lambda x: {"__ndarray_class__": True, "as_npy": _to_npy(x)})
