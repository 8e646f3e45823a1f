import json
import re

import pytest
import torch
from torch import nn

import equipact as eq
from tests.auditor.parts import VECTORS, Apply, chain, gated

FIELD = eq.Contract("E(3)", "point", "vector", preprocessing="positions in Å")


@pytest.fixture(scope="module")
def failure():
    model = nn.Sequential()
    model.add_module("<b>centre</b>", Apply(lambda pos: (pos - pos.mean(0)).relu()))  # <script>
    points = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    return model, points, eq.audit(model, FIELD, points, trials=2)


def test_json_has_the_fixed_keys_and_opens_whole(failure, tmp_path):
    report = failure[2]
    report.save(tmp_path / "audit.json")
    data = json.loads((tmp_path / "audit.json").read_text())
    assert (data["verdict"], data["cause"], data["defect"]) == (
        "broken",
        "operation",
        report.defect,
    )
    assert data["suspect"].keys() >= {"module", "op", "file", "line"}
    assert eq.Report.load(tmp_path / "audit.json") == report


def test_the_witness_replays_from_json_and_clears_once_mended(failure):
    model, points, report = failure
    witness = report.to_dict()["witness"]
    turn = torch.tensor(witness["element"]["matrix"]).float()
    expected = model(points) @ turn.T
    by_hand = float((model(points @ turn.T) - expected).norm() / expected.norm())
    assert eq.replay(witness, model, FIELD, points) == pytest.approx(by_hand, rel=1e-5)
    assert witness["defect"] == pytest.approx(by_hand, rel=1e-5)
    assert eq.replay(witness, lambda pos: pos - pos.mean(0), FIELD, points) < 1e-12


def test_the_summary_fits_one_screen(failure):
    lines = str(failure[2]).splitlines()
    assert lines[0].startswith("BROKEN")
    assert len(lines) <= 30


def test_the_page_is_self_contained_and_keeps_text_as_text(failure, tmp_path):
    failure[2].save(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert [source[:15] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == [
        "data:image/png;"
    ] * 3
    assert "&lt;b&gt;centre" in page
    assert "&lt;script&gt;" in page
    assert "<b>" not in page


@pytest.mark.parametrize("outputs", ["image", "scalar"])
def test_an_image_page_shows_the_witness(outputs, tmp_path):
    model = chain(
        conv=nn.Conv2d(3, 2, 3), end=lambda x: x if outputs == "image" else x.amax((2, 3))
    )
    eq.audit(model, eq.Contract("C(4)", "image", outputs), torch.rand(1, 3, 9, 9)).save(
        tmp_path / "a.html"
    )
    assert "After a rotation by 90°" in (tmp_path / "a.html").read_text()


def test_the_card_states_the_contract_and_its_limits(failure):
    card = failure[2].card()
    for words in ("positions in Å", "must differ", "Elements tried", "tolerance", "Not tested"):
        assert words in card


def test_an_unknown_file_type_is_refused(tmp_path):
    with pytest.raises(eq.InputError, match=r"End the name in \.html"):
        eq.audit(gated, VECTORS, torch.randn(3)).save(tmp_path / "audit.pdf")
