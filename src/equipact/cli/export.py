"""`equipact export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from equipact.cli.flags import Switch
from equipact.data.run_files import check_out
from equipact.errors import InputError, check_suffix, require_extras


def export(
    run: Path,
    *,
    out: Path,
    encoder: str | None = None,
    size: Annotated[tuple[int, ...], Parameter(consume_multiple=True, negative=())] = (),
    overwrite: Switch = False,
) -> None:
    """Write a trained potential, classifier, segmenter or encoder in a form that needs no Equipact.

    Parameters
    ----------
    run
        The run folder.
    out
        The file to write. The whole model is a .pt2 file, for torch.export.load, or an .onnx file.
        An encoder can also be its backbone's state dict, as .safetensors, .pt or .pth. A potential
        is always a .pt2 file.
    encoder
        Run this file.py:factory, for a run that was trained with it.
    size
        The sides of the inputs that it takes. By default the run's, or a segmenter's tile.
    overwrite
        Replace the output if it exists.
    """
    from equipact.train.run import open_run

    record = open_run(run)
    if record.recipe_name == "forces":
        if encoder or size:
            raise InputError("--encoder and --size are for images. A potential takes any size.")
        check_suffix(out, ".pt2")
        check_out(out, overwrite)
        from equipact.train.export_potential import export_potential

        print(f"Wrote {out}. {export_potential(record, out)}.")
        return
    is_encoder = record.recipe_name == "star"
    if not is_encoder and "classes" not in record.metadata:
        raise InputError(
            f"{run} is a run of {record.recipe_name}, and only potentials, image classifiers and "
            "encoders can be exported. Use it through equipact predict, or eq.load in Python."
        )
    check_suffix(out, ".pt2", ".onnx", *((".safetensors", ".pt", ".pth") if is_encoder else ()))
    check_out(out, overwrite)
    if out.suffix.lower() == ".onnx":
        require_extras("onnx")

    from equipact.train.export import export_run

    print(f"Wrote {out}. {export_run(record, out, encoder, size)}.")
