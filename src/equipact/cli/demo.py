"""`equipact demo`."""

from equipact.cli.flags import Files, check_saves


def demo(*, save: Files = ()) -> None:
    """Audit a small force model that has a bug, and then its corrected twin. Needs no download.

    Parameters
    ----------
    save
        Also write the first report: .html, .json, .md or .txt. Repeatable.
    """
    check_saves(save)
    from equipact.auditor import audit
    from equipact.cli.demo_model import CONTRACT, ETHANOL, ForceField
    from equipact.utils.seeding import seeded

    print(f"A small force field on ethanol. Its contract:\n\n  {CONTRACT!r}\n")
    for mended in (False, True):
        with seeded(0):
            model = ForceField(mended)
        report = audit(model, CONTRACT, ETHANOL)
        if mended:
            print("\nThe same weights, with the length of each pull limited in its place:\n")
        print(report)
        for path in () if mended else save:
            report.save(path)
