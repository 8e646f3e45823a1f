"""Write a run's image classifier, segmenter or encoder for plain torch or for ONNX."""

import io
import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.image_set import MAX_SIDE
from equipact.data.rasters import shape_text
from equipact.errors import InputError, ModelError, require
from equipact.laws import image
from equipact.nn.image import FieldLayer
from equipact.ssl.model.backbones import check_trusted, import_factory
from equipact.ssl.model.encoders import like_weights
from equipact.ssl.model.exports import write_export
from equipact.ssl.model.learner import channels_of
from equipact.symmetrize import GroupAverage
from equipact.train.run import Run
from equipact.train.storage import replacing

_FACTS = "equipact.json"
# Two float32 runtimes differ by about 1e-6, and by more in a deep network.
_ONNX_TOLERANCE = 1e-3


def export_run(record: Run, out: Path, encoder: str | None, size: Sequence[int] = ()) -> str:
    """Return a sentence on the inputs that the exported model takes."""
    is_encoder = record.recipe_name == "star"
    if encoder:
        check_trusted([encoder], [record.config.model_dump()["encoder"]] if is_encoder else [])
        import_factory(encoder)
    model: Any = record.load_model()
    shape = _input_shape(record, model, size)
    takes = f"It takes batches of {shape_text(shape)} images "
    takes += "as Equipact reads them" if "channels" in record.metadata else "in [0, 1]"
    write = _write_onnx if out.suffix.lower() == ".onnx" else _write_program
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        if not is_encoder:
            facts = {k: record.metadata[k] for k in ("classes", "labels") if k in record.metadata}
            plain = model.export() if isinstance(model, FieldLayer) else _MeanOverPoses(model)
            write(partial, plain, {"shape": shape, **facts}, _example(record, shape, model))
            takes += f", and gives the logits of {len(facts['classes']):,} classes"
        elif out.suffix.lower() in (".pt2", ".onnx"):
            write(partial, model.learner.encoder, {"shape": shape}, _example(record, shape, model))
        else:
            settings = record.config.model_dump()
            facts = write_export(partial, model, settings["encoder"], settings["width"])
            takes += f", normalised with mean {facts['mean']} and deviation {facts['deviation']}"
    return takes


class _MeanOverPoses(nn.Module):
    """An averaged classifier in a form that traces with any size of batch."""

    def __init__(self, average: GroupAverage) -> None:
        super().__init__()
        self.model, self.elements = average.get_submodule("model"), average.elements

    def forward(self, images: Tensor) -> Tensor:
        poses = [image.transform(g, images) for g in self.elements]
        shapes = dict.fromkeys(pose.shape[2:] for pose in poses)
        logits = [self.model(torch.cat([p for p in poses if p.shape[2:] == s])) for s in shapes]
        return torch.unflatten(torch.cat(logits), 0, (len(poses), images.shape[0])).mean(0)


def _input_shape(record: Run, model: Any, size: Sequence[int]) -> list[int]:
    facts = record.metadata
    channels, *sides = facts.get("shape") or [channels_of(model), model.size, model.size]
    if size and (len(size) not in (1, len(sides)) or not 1 <= min(size) <= max(size) <= MAX_SIDE):
        raise InputError(f"--size takes 1 or {len(sides)} numbers, from 1 to {MAX_SIDE}.")
    size = size or ([facts["tile"]] if "tile" in facts else sides)
    return [channels, *(list(size) * len(sides))[: len(sides)]]


def _example(record: Run, shape: list[int], model: nn.Module) -> Tensor:
    """Two random images on the scale of the training images."""
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    if own := ChannelStatistics.from_metadata(record.metadata):
        spread = (2 * images.movedim(1, -1) - 1) * torch.tensor(own.deviation)
        images = (spread + torch.tensor(own.mean)).movedim(-1, 1).contiguous()
    return like_weights(images, model)


def _write_program(path: Path, model: nn.Module, facts: dict[str, Any], images: Tensor) -> None:
    with path.open("wb") as file:
        torch.export.save(_traced(model, images), file, extra_files={_FACTS: json.dumps(facts)})


def _write_onnx(path: Path, model: nn.Module, facts: dict[str, Any], images: Tensor) -> None:
    """Write one float32 file, and check it in onnxruntime with another size of batch."""
    runtime, model, images = require("onnxruntime", "onnx"), model.float(), images.float()
    names: dict[str, Any] = {
        "input_names": ["image"],
        "output_names": ["logits" if "classes" in facts else "features"],
    }
    # The exporter reports on optional packages, and on its own deprecated calls.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(_traced(model, images), verbose=False, **names)
        except torch.onnx.OnnxExporterError as error:
            raise ModelError(
                f"ONNX cannot express this model: {_reason(error)} Use .pt2."
            ) from error
    program.model.metadata_props[_FACTS] = json.dumps(facts)
    program.model.graph.inputs[0].shape[0] = program.model.graph.outputs[0].shape[0] = "batch"
    program.save(path, external_data=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = torch.from_numpy(session.run(None, {"image": images[:1].numpy()})[0])
    with torch.no_grad():
        expected = model(images[:1])
    if not (error_size := (found - expected).norm()) <= _ONNX_TOLERANCE * expected.norm():
        raise ModelError(
            f"In onnxruntime this model's output differs by {error_size / expected.norm():.1e} of "
            "its size, so nothing was written. Use .pt2."
        )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _traced(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    # The archive cannot tell where a channels-last weight ends.
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    try:
        with redirect_stderr(io.StringIO()):  # On failure, torch prints the graph so far.
            return torch.export.export(
                model.eval(), (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
            )
    except Exception as error:
        raise ModelError(
            f"torch.export cannot trace this model: {_reason(error)}\nIt allows no branch on a "
            "tensor's values. Remove it, or export an encoder's weights as .safetensors."
        ) from error
