"""Write a run's image classifier or encoder for plain torch."""

import io
import json
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch

from equipact.errors import ModelError
from equipact.ssl.model.backbones import check_trusted, import_factory
from equipact.ssl.model.encoders import like_weights
from equipact.ssl.model.exports import write_export
from equipact.train.run import Run
from equipact.train.storage import replacing


def export_run(record: Run, out: Path, encoder: str | None) -> str:
    """Return a sentence on the inputs that the exported model takes."""
    is_encoder = record.recipe_name == "star"
    if encoder:
        check_trusted([encoder], [record.config.model_dump()["encoder"]] if is_encoder else [])
        import_factory(encoder)
    model: Any = record.load_model()
    shape = [3, model.size, model.size] if is_encoder else record.metadata["shape"]
    takes = f"It takes batches of {' x '.join(map(str, shape))} images in [0, 1]"
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        if not is_encoder:
            facts = {"shape": shape, "classes": record.metadata["classes"]}
            _write_program(partial, model.export(), facts)
            takes += f", and gives the logits of {len(facts['classes']):,} classes"
        elif out.suffix.lower() == ".pt2":
            _write_program(partial, model.learner.encoder, {"shape": shape})
        else:
            settings = record.config.model_dump()
            facts = write_export(partial, model, settings["encoder"], settings["width"])
            takes += f", normalised with mean {facts['mean']} and deviation {facts['deviation']}"
    return takes


def _write_program(path: Path, model: Any, facts: dict[str, Any]) -> None:
    # The archive cannot tell where a channels-last weight ends.
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    images = like_weights(torch.zeros(2, *facts["shape"]), model)
    try:
        with redirect_stderr(io.StringIO()):  # On failure, torch prints the graph so far.
            program = torch.export.export(
                model.eval(), (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
            )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise ModelError(
            f"torch.export cannot trace this model: {reason}\nA .pt2 file allows no branch on a "
            "tensor's values. Remove it, or export an encoder's weights as .safetensors."
        ) from error
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={"equipact.json": json.dumps(facts)})
