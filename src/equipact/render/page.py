"""A document as one HTML page that needs no network."""

import base64

from equipact.render.document import Document

_TONES = {
    **dict.fromkeys(("holds", "consistent"), "good"),
    **dict.fromkeys(("broken", "violated"), "bad"),
    **dict.fromkeys(("approximate", "inconclusive", "undetermined"), "unsure"),
}


def to_html(document: Document) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("equipact.render", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        kind=lambda block: type(block).__name__,
        tone=lambda cell: _TONES.get(str(cell).partition(" ")[0], ""),
        base64=lambda data: base64.b64encode(data).decode(),
    )
    return environment.get_template("page.html").render(document=document)
