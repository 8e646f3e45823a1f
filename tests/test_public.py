"""What was released keeps working: every recorded name, parameter, default and flag."""

import json

import pytest

from docs.build_reference import RECORD, ROOT, reference, surface


def breaks(old, new):
    """How a call that suited the old parameters could fail with the new ones."""
    if old is None or new is None:
        return [] if old == new else ["changed kind"]
    positional = old[: old.index("*")] if "*" in old else old
    problems = [] if new[: len(positional)] == positional else ["moved a positional parameter"]
    problems += [f"lost or changed {parameter}" for parameter in old if parameter not in new]
    return problems + [f"now needs {p}" for p in new if p not in old and not set(p) & set("=*")]


@pytest.mark.parametrize(
    ("new", "harmless"),
    [
        (["a", "b=1", "d=0", "*", "c=2"], True),
        (["b=1", "a", "*", "c=2"], False),
        (["a", "b=1", "*", "c=3"], False),
        (["a", "b=1", "*", "c=2", "d"], False),
    ],
)
def test_the_check_tells_additions_from_breaks(new, harmless):
    assert (not breaks(["a", "b=1", "*", "c=2"], new)) == harmless


def test_nothing_public_was_removed_or_changed():
    recorded, current = json.loads(RECORD.read_text()), surface()
    assert not recorded.keys() - current.keys()
    assert not {
        name: found for name in recorded if (found := breaks(recorded[name], current[name]))
    }


def test_the_reference_and_the_record_are_current():
    advice = "Run python docs/build_reference.py"
    assert surface() == json.loads(RECORD.read_text()), advice
    assert reference() == (ROOT / "docs/api.md").read_text(encoding="utf-8"), advice
