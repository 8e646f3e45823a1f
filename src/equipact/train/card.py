"""Reports on a run: the summary after training, an evaluation, and the model card."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from equipact.data import run_files as files
from equipact.data.elements import symbols_of
from equipact.data.paths import paths_of
from equipact.errors import InputError
from equipact.render import Block, Code, Document, Facts, Heading, Paragraph, Picture, Table
from equipact.train.run import Run, open_run, resume_command
from equipact.train.storage import FORMAT, read_json
from equipact.user_code import file_in, with_file

MOST_CLASSES_SHOWN = 20


def describe_result(folder: Path, metrics: Mapping[str, Any]) -> Document:
    """Summarise what `train` returned."""
    facts = [("trained", _length(metrics)), *_held_out(metrics), _symmetry(metrics["audit"])]
    blocks: list[Block] = [Facts([*facts, *_physics(metrics)[:1]]), *_by_class(metrics["test"])]
    if (folder / files.EXAMPLES).is_file():
        blocks.append(Paragraph(f"{folder / files.EXAMPLES} shows some results."))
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
    return Document(f"{result['recipe']}: {folder}", [Facts(facts), *_by_class(result["test"])])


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
    physics = _physics(metrics)
    dynamics: list[Block] = [Heading("Dynamics"), Facts(physics)] if physics else []
    blocks: list[Block] = [
        Paragraph(run.config.summary()),
        Facts([*_subject(run, settings, metrics), ("trained", _length(metrics))]),
        Heading("Accuracy"),
        Facts(_held_out(metrics) or [("held-out data", "none, so accuracy was not measured")]),
        *_by_class(metrics["test"]),
        *_picture(run.folder / files.EXAMPLES, "Some results"),
        Heading("Symmetry"),
        Facts([_symmetry(metrics["audit"])]),
        *([Code(contract.to_toml())] if contract else []),
        *dynamics,
        Heading("Limits"),
        Paragraph(
            "Accuracy was measured on data like the training set, and the audit ran on a few "
            "samples. Symmetry implies neither conservation nor stability: for a model of dynamics "
            "or of forces, the rollout command measures those."
        ),
        Heading("Training"),
        *_picture(run.folder / files.CURVE, "Learning curve"),
        Code(tomli_w.dumps({"recipe": run.recipe_name, **settings})),
    ]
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
    model = settings.get("backbone") or settings.get("model", "network")
    facts = [
        ("recipe", run.recipe_name),
        ("model", f"{model}, {metrics['parameters']:,} parameters"),
        ("samples", ", ".join(f"{n:,} {split}" for split, n in run.data["sizes"].items())),
        *((name, f"{settings[name]}, SHA-256 {d[:16]}") for name, d in run.data["sha256"].items()),
    ]
    if "target" in run.metadata:
        facts.append(("target", f"{run.metadata['target']}, a {run.metadata['law']}"))
    if "elements" in run.metadata:
        facts.append(("elements", f"{', '.join(symbols_of(run.metadata['elements']))}; no others"))
    if "isolated" in run.metadata:
        known = ", ".join(symbols_of(run.metadata["isolated"]["known"]))
        facts.append(("reference energies", known or "none, so atomization energies are arbitrary"))
    if "classes" in run.metadata:
        facts.append(("target", describe_classes(run.metadata["classes"])))
    return facts


def describe_classes(classes: Sequence[str]) -> str:
    """Name the first classes, so that a folder that was laid out wrongly shows at once."""
    return f"{len(classes):,} classes ({_listed(classes)})"


def _picture(path: Path, caption: str) -> list[Block]:
    return [Picture(path.read_bytes(), caption)] if path.is_file() else []


def _by_class(values: Mapping[str, Any]) -> list[Block]:
    """Tabulate metrics such as "recall/cat", and name the classes that were never predicted."""
    rows: dict[str, dict[str, Any]] = {}
    for name, slash, label in (key.partition("/") for key in values):
        if slash:
            rows.setdefault(label, {})[name] = values[f"{name}/{label}"]
    if not rows:
        return []
    columns = list(dict.fromkeys(key.partition("/")[0] for key in values if "/" in key))
    worst = set(sorted(rows, key=lambda label: rows[label].get("recall", 2))[:MOST_CLASSES_SHOWN])
    table = [
        [label, *(_cell(row.get(name), is_count=place < 2) for place, name in enumerate(columns))]
        for label, row in rows.items()
        if label in worst
    ]
    blocks: list[Block] = [Table(["class", *columns], table)]
    if len(worst) < len(rows):
        blocks.append(Paragraph(f"These {len(worst)} have the lowest recall. The JSON has all."))
    if missed := [label for label, row in rows.items() if "recall" in row and not row["predicted"]]:
        blocks.append(Paragraph(f"Never predicted: {_listed(missed)}."))
    return blocks


def _cell(value: float | None, *, is_count: bool) -> str:
    return "-" if value is None else f"{value:,.0f}" if is_count else f"{value:.3f}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + ", ..." * (len(names) > 10)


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
        if "/" not in name
    ]


def _symmetry(audit: Mapping[str, Any] | None) -> tuple[str, str]:
    if audit is None:
        return "symmetry", "not audited"
    defect = "" if audit["defect"] is None else f", defect {audit['defect']:.1e}"
    cause = f" ({audit['cause']})" if audit["cause"] else ""
    return "symmetry", f"{audit['group']}: {audit['verdict']}{cause}{defect}"


def _physics(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The verdict on a potential's physical claims, and then each of them."""
    if not (audit := metrics.get("potential_md")):
        return []
    claims = [(claim["name"], claim["verdict"]) for claim in audit["claims"]]
    doubted = "; ".join(name for name, verdict in claims if verdict != "holds")
    where = f" ({doubted}: see {files.PHYSICS_PAGE})" if doubted else ""
    return [("potential-md", audit["verdict"] + where), *claims]
