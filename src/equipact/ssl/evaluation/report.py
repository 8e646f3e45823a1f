"""An evaluation as a report: tables, and with `pictures` the plots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from equipact.render import Block, Bullets, Document, Facts, Heading, Paragraph, Table
from equipact.ssl.evaluation import figures
from equipact.ssl.evaluation.classifiers import EPISODES, WAYS, Accuracy
from equipact.ssl.model.heads import EMBEDDING

if TYPE_CHECKING:
    from equipact.ssl.evaluation.results import Evaluation

_MOST_DATA_COLUMNS = 4


def describe(evaluation: Evaluation, *, pictures: bool) -> Document:
    encoders = evaluation.encoders
    facts = [(name, f"{scores.features:,} features") for name, scores in encoders.items()]
    blocks: list[Block] = [
        Facts([*facts, ("images", f"{evaluation.size} x {evaluation.size} pixels")]),
        *_transfer(evaluation),
        *_few_shot(evaluation),
        *_detection(evaluation),
        *_equivariance(evaluation),
        *_experts(evaluation, pictures),
    ]
    histories = {name: scores.history for name, scores in encoders.items() if scores.history}
    if pictures and histories:
        blocks += [Heading("Convergence"), figures.convergence(histories)]
    if pictures and evaluation.thumbnails:
        blocks.append(Heading("Retrieval"))
        for name, scores in encoders.items():
            blocks.append(figures.retrieval(name, scores.retrieval, evaluation.thumbnails))
    if evaluation.notes:
        blocks += [Heading("Notes"), Bullets(evaluation.notes)]
    return Document(f"Evaluation of {', '.join(encoders)}", blocks)


def _percent(accuracy: Accuracy) -> str:
    return f"{accuracy.percent:.1f} ± {accuracy.interval:.1f}"


def _transfer(evaluation: Evaluation) -> Iterator[Block]:
    encoders, ranks = evaluation.encoders, evaluation.mean_ranks
    if not ranks:
        return
    header = ["encoder", *next(iter(encoders.values())).transfer, "mean", "mean rank"]
    rows = [
        [name, *map(_percent, s.transfer.values()), f"{s.transfer_mean:.1f}", f"{ranks[name]:.2f}"]
        for name, s in encoders.items()
    ]
    if len(header) - 3 > max(_MOST_DATA_COLUMNS, len(rows)):
        header, *rows = map(list, zip(["data set", *header[1:]], *rows, strict=True))
    yield Heading("Linear transfer")
    yield Paragraph("Test accuracy in percent, with a 95% interval over the test images.")
    yield Table(header, rows)


def _few_shot(evaluation: Evaluation) -> Iterator[Block]:
    rows = [
        [name, task, *map(_percent, by_shots.values())]
        for name, scores in evaluation.encoders.items()
        for task, by_shots in scores.few_shot.items()
    ]
    if rows:
        yield Heading("Few-shot")
        yield Paragraph(
            f"{WAYS}-way accuracy in percent, with a 95% interval over {EPISODES:,} episodes."
        )
        yield Table(["encoder", "data set", "1 shot", "5 shots"], sorted(rows, key=lambda r: r[1]))


def _detection(evaluation: Evaluation) -> Iterator[Block]:
    rows = [
        [name, *(f"{value:.1f}" for value in vars(scores.detection).values())]
        for name, scores in evaluation.encoders.items()
        if scores.detection
    ]
    if rows:
        yield Heading("Detection")
        yield Paragraph("Average precision of Faster R-CNN on the frozen encoder, in percent.")
        yield Table(["encoder", "AP", "AP50", "AP75"], rows)


def _equivariance(evaluation: Evaluation) -> Iterator[Block]:
    found = {name: s.equivariance for name, s in evaluation.encoders.items() if s.equivariance}
    if not found:
        return
    yield Heading("Equivariance")
    yield Paragraph(
        f"Linear probes on views of {evaluation.images:,} images, a fifth of them held out. R is "
        "the cosine of a view's features with their prediction from the original's and the view's "
        "parameters. Higher is better, but raw R flatters an untrained encoder: read centred R "
        "against its control, which is not told the parameters. P is the error in recovering the "
        "parameters from the features. Lower is better, and its control is not shown the view."
    )
    yield Table(
        ["encoder", "raw R", "centred R", "R control", "P", "P control"],
        [
            [name, *(f"{v:.3f}" for v in (e.r, e.r_centred, e.r_centred_control, e.p, e.p_control))]
            for name, e in found.items()
        ],
    )
    parameters = next(iter(found.values())).p_by_parameter
    yield Table(
        ["P of", *found],
        [[key, *(f"{e.p_by_parameter[key]:.2f}" for e in found.values())] for key in parameters],
    )


def _experts(evaluation: Evaluation, pictures: bool) -> Iterator[Block]:
    found = {n: s.specialisation for n, s in evaluation.encoders.items() if s.specialisation}
    if not found:
        return
    few = evaluation.images < 4 * EMBEDDING
    yield Heading("Experts")
    yield Paragraph(
        "Redundancy is the mean canonical correlation; its null is what shuffled images give. "
        "Router distance is the share of an image's weight that the two tasks place differently."
        + f" With {evaluation.images} images the null is high: give some thousands."
        * few
    )
    yield Table(
        ["encoder", "between experts", "between the two embeddings", "router distance"],
        [
            [
                name,
                *(
                    f"{c.mean:.3f} (null {c.null:.3f})"
                    for c in (s.between_experts, s.between_embeddings)
                ),
                f"{s.router_distance:.2f}",
            ]
            for name, s in found.items()
        ],
    )
    if pictures:
        yield figures.routing({name: s.routing for name, s in found.items()})
