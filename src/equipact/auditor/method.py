"""How an audit was made, and what it left out, in words."""

from collections.abc import Sequence

from equipact.auditor.examination import Examination
from equipact.auditor.offgrid import PREFIX, SCORED_DISC
from equipact.laws import ignore
from equipact.laws.pixels import INTERPOLATION

NO_DISTINCTIONS = "That any two inputs stay distinguishable: the contract names none."
OTHER_INPUTS = "Other inputs, accuracy, and robustness: a pass is evidence, not proof."


def describe_method(examinations: Sequence[Examination], training: bool) -> dict[str, str]:
    subject = examinations[0].native.subject
    findings = [finding for found in examinations for finding in found.findings]
    precision = "the model's own"
    if any(finding.survey.setting.double for finding in findings):
        precision += ", and float64"
    method = {
        "examples": str(len(examinations)),
        "elements": str(len(examinations[0].probes)),
        "seed": str(subject.seed),
        "model calls": str(subject.calls),
        "precision": precision,
    }
    if subject.is_module:
        method["mode"] = "training" if training else "eval"
    if subject.loan.trainable:
        perturbed = any(found.tried_other_weights for found in examinations)
        method["weights"] = "as given and perturbed" if perturbed else "as given"
    method["defect"] = (
        "the Euclidean norm of f(g·x) - g·f(x), over the output's norm about its mean or its "
        "change on nearby inputs, whichever is larger"
    )
    if any(finding.factor.startswith(PREFIX) for finding in findings):
        method["off the grid"] = (
            f"{INTERPOLATION}; the input is faded outside its disc, and an image is scored within "
            f"{SCORED_DISC:.0%} of the radius"
        )
    return method


def list_untested(examinations: Sequence[Examination]) -> list[str]:
    native = examinations[0].native
    subject = native.subject
    untested = [reason for found in examinations for reason in found.untested]
    untested += [f"{name}, which has no law or is ignored." for name in subject.skipped_outputs]
    untested += [
        f"{leaf.name} has no law, and was passed unchanged."
        for leaf in native.inputs.leaves
        if not leaf.declared and leaf.law != ignore
        if leaf.shape or hasattr(leaf.value, "__dict__")
    ]
    absent = [
        name
        for name in subject.absent_outputs
        if all(name not in e.native.base for e in examinations)
    ]
    if idle := subject.loan.frozen_dormant_names():
        untested.append(f"Other values of frozen weights. Idle ones ({idle[-1]}) can hide a fault.")
    untested += [f"{name}, for which the model returned None." for name in absent]
    if native.group.translates and native.inputs.points is None:
        untested.append("Translations: no input is a point, so they moved nothing.")
    if not native.inputs.contract.distinguishes:
        untested.append(NO_DISTINCTIONS)
    return [*untested, OTHER_INPUTS]
