import json
from html.parser import HTMLParser

from equipact import render

HOSTILE = "<script>alert(1)</script> | [x](y) `z` \x1b[2J"
DOCUMENT = render.Document(
    HOSTILE,
    [
        render.Heading(HOSTILE),
        render.Facts([(HOSTILE, HOSTILE)]),
        render.Bullets([HOSTILE]),
        render.Table([HOSTILE, "b"], [[HOSTILE, 1]]),
        render.Code(HOSTILE, 3, 3),
    ],
    "holds",
)


def test_users_text_makes_no_element_in_a_page():
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page := render.to_html(DOCUMENT))
    assert "table" in tags
    assert "script" not in tags
    assert page.count("&lt;script&gt;") == 9


def test_users_text_makes_no_link_or_column_in_markdown():
    prose = render.to_markdown(DOCUMENT).partition("```")[0]
    assert "<script" not in prose.replace("\\<", "")
    assert "[x](y)" not in prose
    rows = [line for line in prose.splitlines() if line.startswith("|")]
    assert [row.replace("\\|", "").count("|") for row in rows] == [3, 3, 3]


def test_users_text_does_not_drive_the_terminal():
    assert "\x1b" not in render.to_text(DOCUMENT)


def test_json_is_strict():
    assert json.loads(render.to_json({"a": [float("nan"), 1.5]})) == {"a": [None, 1.5]}
