"""Finding test samples that are also training samples, by their contents."""

import hashlib
from collections.abc import Collection, Iterable

import numpy as np

from equipact.errors import InputError
from equipact.utils.notices import notify

# Public data sets repeat a few samples. Beyond this share, one side is taken from the other.
MAX_SHARED = 0.5


def fingerprint(*arrays: np.ndarray) -> bytes:
    return hashlib.blake2b(b"".join(a.tobytes() for a in arrays), digest_size=16).digest()


def check_apart(
    trained: Iterable[bytes],
    tested: Iterable[bytes],
    names: Collection[str],
    *,
    refuse: bool = True,
    sides: str = "--data and --test",
) -> None:
    """Refuse a test set that is mostly training data, and warn of a smaller overlap."""
    used, held_out = set(trained), dict(zip(tested, names, strict=True))
    if not (shared := [name for key, name in held_out.items() if key in used]):
        return
    message = (
        f"{shared[0]} is part of both {sides}: {len(shared):,} of the {len(held_out):,} different "
        "test samples are copies of training samples, so they are not held out."
    )
    if refuse and len(shared) > MAX_SHARED * min(len(used), len(held_out)):
        raise InputError(f"{message} Test on other samples.")
    notify(message)
