"""Reading named arrays, without ever unpickling."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file

from equipact.data.paths import check_weights_format
from equipact.errors import InputError

ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors")
MAX_BYTES = 16 * 2**30


def read_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Read .npz, .npy or .safetensors. The one array of a .npy file takes the file's stem."""
    file = Path(path)
    if not file.is_file():
        raise InputError(f"There is no file {file}. Check the path.")
    try:
        if file.suffix.lower() == ".safetensors":
            return {
                name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
                for name, tensor in load_file(file).items()
            }
        # torch reads only the machine's own byte order.
        return {
            name: array.astype(array.dtype.newbyteorder("="), copy=False)
            for name, array in _read_numpy(file).items()
        }
    except (
        ValueError,
        EOFError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
        SafetensorError,
    ) as error:
        reason = "it is no array file, or holds Python objects" if "pickle" in str(error) else error
        raise InputError(
            f"Cannot read {file}: {reason}. Save plain numeric arrays with numpy.savez."
        ) from None


def _read_numpy(file: Path) -> dict[str, NDArray[Any]]:
    with file.open("rb") as stream:
        loaded = np.load(stream, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        if sum(member.file_size for member in loaded.zip.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**30} GiB, the limit")
        # Archivers add members of their own, which numpy returns as bytes or cannot read.
        return {
            name.removesuffix(".npy"): loaded[name]
            for name in loaded.zip.namelist()
            if name.endswith(".npy") and not name.startswith("__MACOSX/")
        }


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    check_weights_format(path)
    return {name: torch.from_numpy(array) for name, array in read_arrays(path).items()}
