"""`equipact export`."""

from pathlib import Path

from equipact.cli.flags import Switch
from equipact.data.run_files import check_out
from equipact.errors import InputError, check_suffix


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
    from equipact.train.run import open_run

    record = open_run(run)
    is_encoder = record.recipe_name == "star"
    if not is_encoder and "classes" not in record.metadata:
        raise InputError(
            f"{run} is a run of {record.recipe_name}, and only image classifiers and encoders can "
            "be exported. Use this one through equipact predict, or eq.load in Python."
        )
    check_suffix(out, ".pt2", *((".safetensors", ".pt", ".pth") if is_encoder else ()))
    check_out(out, overwrite)

    from equipact.train.export import export_run

    print(f"Wrote {out}. {export_run(record, out, encoder)}.")
