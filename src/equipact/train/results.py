"""The end of a run: test metrics, the learning curve and the audit of the kept weights."""

from typing import Any

import torch

from equipact.data import run_files as files
from equipact.errors import explaining_memory_errors
from equipact.train.inference import audit_model, audit_physics, measure_test, summarise_audit
from equipact.train.logger import learning_curve, write_history
from equipact.train.loop import Loop
from equipact.train.storage import FORMAT, replacing, write_json


@explaining_memory_errors("testing the model", "The weights are saved: use `equipact evaluate`.")
def write_results(loop: Loop) -> dict[str, Any]:
    """Judge the weights as a user will load them, and return what `metrics.json` holds."""
    run, data, progress = loop.run, loop.data, loop.state.progress
    model = run.load_model(loop.fabric.device)
    prefix, used = "validation_", loop.fabric.strategy.precision.precision.partition("-")[0]
    metrics = {
        "format": FORMAT,
        "recipe": run.recipe_name,
        "finished": progress.step == loop.plan.steps,
        "steps": progress.step,
        "epochs": progress.step / loop.plan.steps_per_epoch,
        "best_step": progress.best["step"],
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "precision": used if run.config.precision == "auto" else run.config.precision,
        "seconds": progress.seconds,
        "cpu_seconds": progress.cpu_seconds,
        "units": run.metadata.get("units", {}),
        "validation": {
            key.removeprefix(prefix): value
            for key, value in progress.best.items()
            if key.startswith(prefix)
        },
        "test": measure_test(run, model, data.test) if data.test else {},
        "audit": None,
    }
    write_json(run.folder / files.METRICS, metrics)
    write_history(run.folder, progress.history)
    with replacing(run.folder / files.CURVE) as partial:
        partial.write_bytes(learning_curve(progress.history, progress.best, loop.recipe.monitor))
    held_out = data.test or data.validation or data.train
    with torch.no_grad():
        examples = loop.recipe.picture(model, held_out)
    if examples:
        with replacing(run.folder / files.EXAMPLES) as partial:
            partial.write_bytes(examples)
    if run.config.audit and (report := audit_model(run, held_out)) is not None:
        for name in (files.AUDIT, files.AUDIT_PAGE):
            with replacing(run.folder / name) as partial:
                report.save(partial)
        metrics["audit"] = summarise_audit(report, loop.recipe.contract(model))
        write_json(run.folder / files.METRICS, metrics)
    if run.config.audit and (report := audit_physics(run, held_out)) is not None:
        with replacing(run.folder / files.PHYSICS_PAGE) as partial:
            report.save(partial)
        found = report.to_dict()
        claims = [{key: c[key] for key in ("claim", "name", "verdict")} for c in found["claims"]]
        metrics["potential_md"] = {"verdict": found["verdict"], "claims": claims}
        write_json(run.folder / files.METRICS, metrics)
    return metrics
