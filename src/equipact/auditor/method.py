"""How an audit was made, and what it left out, in words."""

from collections.abc import Sequence

from equipact.auditor.report.records import NO_DISTINCTIONS, OTHER_INPUTS
from equipact.auditor.verdicts.example import ExampleResult
from equipact.auditor.verdicts.offgrid import SCORED_DISC, unshifted_axes
from equipact.auditor.verdicts.random_models import LEVEL
from equipact.laws.pixels import INTERPOLATION


def describe_method(results: Sequence[ExampleResult]) -> dict[str, str]:
    runner = results[0].native.runner
    findings = [finding for found in results for finding in found.findings]
    precision = "the model's own"
    if any(finding.baseline.setting.double for finding in findings):
        precision += ", and float64"
    method = {
        "examples": str(len(results)),
        "elements": str(len(results[0].probes)),
        "seed": str(runner.seed),
        "model calls": str(runner.calls),
        "precision": precision,
    }
    if samples := next((finding.samples for finding in findings if finding.samples), None):
        method["samples"] = (
            f"{samples} of each random output for each element, compared in distribution at level "
            f"{LEVEL} over all tests; the floor is the least defect that shows nine times in ten"
        )
    if runner.is_module:
        method["mode"] = "training" if runner.training else "eval"
    if runner.weights.trainable:
        perturbed = any(found.tried_other_weights for found in results)
        method["weights"] = "as given and perturbed" if perturbed else "as given"
    method["defect"] = (
        "the Euclidean norm of f(g·x) - g·f(x), over the output's norm about its mean or its "
        "change on nearby inputs, whichever is larger"
    )
    if any(finding.factor.off_grid for finding in findings):
        method["off the grid"] = (
            f"{INTERPOLATION}; the input is faded outside its disc, and an image is scored within "
            f"{SCORED_DISC:.0%} of the radius"
        )
    return method


def list_untested(results: Sequence[ExampleResult]) -> list[str]:
    native = results[0].native
    runner = native.runner
    untested = [reason for found in results for reason in found.untested]
    untested += [f"{name}, which has no law or is ignored." for name in runner.skipped_outputs]
    untested += [
        f"{leaf.name} has no law, and was passed unchanged."
        for leaf in native.inputs.leaves
        if not leaf.declared and not leaf.law.traits.ignored
        if leaf.shape or hasattr(leaf.value, "__dict__")
    ]
    absent = [
        name for name in runner.absent_outputs if all(name not in e.native.base for e in results)
    ]
    if idle := runner.weights.frozen_zero_init_names():
        untested.append(f"Other values of frozen weights. Zeros ({idle[-1]}) can hide a fault.")
    untested += [f"{name}, for which the model returned None." for name in absent]
    if native.group.translates and native.inputs.points is None:
        untested.append("Translations: no input is a point, so they moved nothing.")
    untested += filter(None, [unshifted_axes(native.inputs)])
    has_mask = any(leaf.law.traits.mask for leaf in native.inputs.leaves)
    if has_mask and all(f.factor.kind != "padding" for e in results for f in e.findings):
        untested.append("Padding of your own: the example's mask marks none.")
    if has_mask:
        untested.append("Another amount of padding: a mean over the padded length would pass.")
    if native.group.margin:
        untested.append(f"Under shifts, whatever lies within {native.group.margin} px of an edge.")
    if not native.inputs.contract.distinguishes:
        untested.append(NO_DISTINCTIONS)
    return [*untested, OTHER_INPUTS]
