"""Reads the tensors that `torch.save` has written, without PyTorch and without running the file's code.

Such a file is a zip archive: a pickle, and the raw values of each tensor that it refers to.
"""

import io
import zipfile
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.limits import check_claim, check_size
from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes.pickle_sizes import check_claims_in
from streamtrain.formats.filetypes.pickles import SafeUnpickler, built_value, stand_in
from streamtrain.storage.files import File, read_bytes, unreadable

TORCH_SUFFIXES = (".pt", ".pth")

_STORAGE_TYPES = {
    "Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "u2", "Long": "i8", "Int": "i4", "Short": "i2",
    "Char": "i1", "Byte": "u1", "Bool": "?",
}  # fmt: skip


def read_torch_file(file: File) -> Any:
    """The saved value, with a NumPy array for each tensor."""
    if read_bytes(file.path, 1) == b"\x80":
        raise StreamtrainError(
            f"{file.path} has the format of PyTorch before 1.6. Load it with torch.load, and save it again."
        )
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
            check_size(f"{file.path}, which can only be read whole,", size)
            check_claim(file.path, (), size, file.size)
            return built_value(_TorchUnpickler(archive, file), file)
    except StreamtrainError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise unreadable(file.path, "a PyTorch file", f"{type(error).__name__}: {error}", b"PK") from None


class _TorchUnpickler(SafeUnpickler):
    def __init__(self, archive: zipfile.ZipFile, file: File) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].partition("/")[0]
        check_claims_in(data := archive.read(f"{self._folder}/data.pkl"))
        super().__init__(io.BytesIO(data), file.path, ())
        self._storages: dict[tuple[str, str], np.ndarray] = {}
        self._storage = stand_in(self._values)
        self._tensor = stand_in(partial(_tensor, file))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in _STORAGE_TYPES:
            return name.removesuffix("Storage")
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._tensor
        return super().find_class(module, name)

    def persistent_load(self, identity: Any) -> Any:
        return self._storage(*identity[1:3])

    def _values(self, _: Any, kind: str, key: str) -> np.ndarray:
        if (kind, key) not in self._storages:
            values = np.frombuffer(self._archive.read(f"{self._folder}/data/{key}"), _STORAGE_TYPES[kind])
            is_short_float = kind == "BFloat16"  # the upper half of a float32
            self._storages[kind, key] = (values.astype("u4") << 16).view("f4") if is_short_float else values
        return self._storages[kind, key]


def _tensor(file: File, _: Any, values: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.dtype.hasobject:
        raise ValueError("a tensor has no storage")
    check_claim(f"a tensor in {file.path}", shape, values.itemsize, file.size)
    steps = [stride * values.itemsize for stride in strides]
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, steps)  # NumPy checks the bounds
