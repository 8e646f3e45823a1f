"""The rule for a flag that is given twice, which every command follows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from equipact.errors import InputError


@dataclass(frozen=True)
class Flag:
    """The setting that a flag sets, and how many values it takes. `--no-x` sets that of `--x`."""

    setting: str
    values: Literal["none", "one", "many", "files"]


def merge_repeats(words: Sequence[str], flags: Mapping[str, Flag]) -> list[str]:
    """Drop a flag that says the same again, and refuse one that says something else.

    A flag that takes many values may be repeated freely. One that takes "files" is repeated here
    for each word that follows it, as after a shell has expanded `--data *.xyz`.
    """
    kept: list[str] = []
    said: dict[str, list[str]] = {}
    rest = list(words)
    while rest and rest[0] != "--":
        taken = [rest.pop(0)]
        name, equals, value = taken[0].partition("=")
        flag = flags.get(name)
        if flag is not None and flag.values == "files" and not equals and rest:
            kept += [name, rest.pop(0)]
            if rest and not rest[0].startswith("-"):
                rest.insert(0, name)
            continue
        if flag is None or flag.values in ("many", "files"):
            kept += taken
            continue
        if flag.values == "one" and not equals and rest:
            taken.append(rest.pop(0))
        current = [name, value] if equals else taken
        first = said.setdefault(flag.setting, current)
        if first is current:
            kept += taken
        elif first != current:
            raise InputError(
                f"{name} takes one value, and was given twice: {' '.join(first)} and "
                f"{' '.join(current)}. Keep one."
            )
    return kept + rest
