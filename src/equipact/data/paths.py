"""The files that a data argument names: one path, or several."""

import os
from collections.abc import Sequence
from pathlib import Path

from equipact.errors import InputError

Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class PathList(tuple[Path, ...]):
    """Paths that read well in a message."""

    def __str__(self) -> str:
        return ", ".join(map(str, self))


def paths_of(sources: Sources) -> PathList:
    """Return each path once, in order."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    paths: dict[Path, Path] = {}
    for path in (Path(source).expanduser() for source in listed):
        paths.setdefault(path.resolve(), path)
    if not paths:
        raise InputError("The list of files is empty. Give at least one.")
    return PathList(paths.values())


def existing_paths(sources: Sources) -> PathList:
    for path in (paths := paths_of(sources)):
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Check the path.")
    return paths


def check_weights_format(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise InputError(
            f"--weights reads .safetensors and .npz, not {path.name}: torch.save writes a pickle, "
            "which Equipact never opens.\nSave the model with "
            'safetensors.torch.save_file(model.state_dict(), "weights.safetensors"), '
            "or load the file in your factory."
        )
