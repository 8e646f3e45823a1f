"""Reports on a run: the summary after training, an evaluation, and the model card."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from equipact.data import run_files as files
from equipact.data.elements import symbols_of
from equipact.data.paths import paths_of
from equipact.errors import InputError
from equipact.render import Block, Code, Document, Facts, Heading, Paragraph, Picture
from equipact.train.run import Run, open_run, resume_command
from equipact.train.storage import FORMAT, read_json
from equipact.user_code import file_in, with_file


def describe_result(folder: Path, metrics: Mapping[str, Any]) -> Document:
    """Summarise what `train` returned."""
    facts = [("trained", _length(metrics)), *_held_out(metrics), _symmetry(metrics["audit"])]
    blocks: list[Block] = [Facts(facts)]
    if not metrics["finished"]:
        blocks.append(Paragraph(f"--max-minutes ran out. To resume, run: {resume_command(folder)}"))
    return Document(f"{metrics['recipe']}: {folder}", blocks)


def describe_evaluation(folder: Path, result: Mapping[str, Any]) -> Document:
    """Summarise what `evaluate` returned."""
    facts = [
        ("data", f"{result['data']}, {result['samples']:,} samples"),
        *_values("", result["test"], result["units"]),
        _symmetry(result["audit"]),
    ]
    return Document(f"{result['recipe']}: {folder}", [Facts(facts)])


def model_card(folder: Path) -> tuple[Document, dict[str, Any]]:
    """Return a run's card, and the same facts as plain data."""
    run = open_run(folder)
    if not (run.folder / files.METRICS).is_file():
        raise InputError(f"{folder} has no results yet. Finish it with: {resume_command(folder)}")
    metrics = read_json(run.folder / files.METRICS)
    contract = run.recipe.contract(run.load_model())
    settings = run.config.model_dump(mode="json", exclude_none=True)
    # A card is for sharing, so it names the files but not the folders that they were in.
    for key in settings.keys() & run.config.path_fields():
        settings[key] = ", ".join(path.name for path in paths_of(settings[key]))
    settings.update({k: with_file(v, file_in(v).name) for k, v in run.config.factories().items()})
    blocks: list[Block] = [
        Paragraph(run.config.summary()),
        Facts([*_subject(run, settings, metrics), ("trained", _length(metrics))]),
        Heading("Accuracy"),
        Facts(_held_out(metrics) or [("held-out data", "none, so accuracy was not measured")]),
        Heading("Symmetry"),
        Facts([_symmetry(metrics["audit"])]),
        *([Code(contract.to_toml())] if contract else []),
        Heading("Limits"),
        Paragraph(
            "Accuracy was measured on data like the training set, and the audit ran on a few "
            "samples. Symmetry implies neither conservation nor stability: for a model of dynamics "
            "or of forces, the rollout command measures those."
        ),
        Heading("Training"),
    ]
    if (curve := run.folder / files.CURVE).is_file():
        blocks.append(Picture(curve.read_bytes(), "Learning curve"))
    blocks.append(Code(tomli_w.dumps({"recipe": run.recipe_name, **settings})))
    facts = {
        "format": FORMAT,
        **metrics,
        "config": settings,
        "metadata": run.metadata,
        "data": run.data,
        "contract": contract.to_dict() if contract else None,
    }
    return Document(f"Model card: {run.folder.resolve().name}", blocks), facts


def _subject(
    run: Run, settings: Mapping[str, Any], metrics: Mapping[str, Any]
) -> list[tuple[str, str]]:
    facts = [
        ("recipe", run.recipe_name),
        ("model", f"{settings.get('model', 'network')}, {metrics['parameters']:,} parameters"),
        ("samples", ", ".join(f"{n:,} {split}" for split, n in run.data["sizes"].items())),
        *((name, f"{settings[name]}, SHA-256 {d[:16]}") for name, d in run.data["sha256"].items()),
    ]
    if "target" in run.metadata:
        facts.append(("target", f"{run.metadata['target']}, a {run.metadata['law']}"))
    if "elements" in run.metadata:
        facts.append(("elements", f"{', '.join(symbols_of(run.metadata['elements']))}; no others"))
    if "classes" in run.metadata:
        facts.append(("target", describe_classes(run.metadata["classes"])))
    return facts


def describe_classes(classes: Sequence[str]) -> str:
    """Name the first classes, so that a folder that was laid out wrongly shows at once."""
    return f"{len(classes):,} classes ({', '.join(classes[:10])}{', ...' * (len(classes) > 10)})"


def _length(metrics: Mapping[str, Any]) -> str:
    return (
        f"{metrics['steps']:,} steps ({metrics['epochs']:.4g} epochs) in {metrics['seconds']:.0f} s"
        f"{'' if metrics['finished'] else ', unfinished'}; kept step {metrics['best_step']:,}"
    )


def _held_out(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    split = "test" if metrics["test"] else "validation"
    return _values(f"{split} ", metrics[split], metrics["units"])


def _values(
    prefix: str, values: Mapping[str, Any], units: Mapping[str, Any]
) -> list[tuple[str, str]]:
    return [
        (
            prefix + name,
            "not finite" if value is None else f"{value:.4g} {units.get(name, '')}".strip(),
        )
        for name, value in values.items()
    ]


def _symmetry(audit: Mapping[str, Any] | None) -> tuple[str, str]:
    if audit is None:
        return "symmetry", "not audited"
    defect = "" if audit["defect"] is None else f", defect {audit['defect']:.1e}"
    cause = f" ({audit['cause']})" if audit["cause"] else ""
    return "symmetry", f"{audit['group']}: {audit['verdict']}{cause}{defect}"
