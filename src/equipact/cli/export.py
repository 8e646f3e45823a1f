"""`equipact export`."""

from pathlib import Path

from equipact.cli.flags import Switch


def export(run: Path, *, out: Path, encoder: str | None = None, overwrite: Switch = False) -> None:
    """Write a trained image classifier or encoder in a form that needs no Equipact.

    Parameters
    ----------
    run
        The run folder.
    out
        The file to write. A .pt2 file is the whole model, for torch.export.load. An encoder can
        also be its backbone's state dict, as .safetensors, .pt or .pth.
    encoder
        Run this file.py:factory, for a run that was trained with it.
    overwrite
        Replace the output if it exists.
    """
    from equipact.train.export import export_run

    print(f"Wrote {out}. {export_run(run, out, encoder, overwrite)}.")
