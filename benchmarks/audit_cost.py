"""What an audit costs beside the model's own calls.

OMP_NUM_THREADS=1 python benchmarks/audit_cost.py [small] [overhead] [scaling] [resnet]
"""

import statistics
import sys
import time

import torch
from timing import keep_freed_memory, peak_bytes, print_table
from torch import nn

import equipact as eq

CLOUD = eq.Contract("E(3) * S(node)", "point[node]", ("scalar", "vector[node]"))
clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
CALL_SECONDS = []  # outside the model, since an audit restores its attributes


class Radial(nn.Module):
    """A field about the centroid, linear in the number of points. It times its own calls."""

    def __init__(self, width: int, depth: int, broken: bool = False) -> None:
        super().__init__()
        hidden = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.SiLU())]
        self.mlp = nn.Sequential(nn.Linear(1, width), *hidden, nn.Linear(width, 1))
        self.broken = broken

    def forward(self, pos):
        start = clock()
        offsets = pos - pos.mean(0)
        strength = self.mlp(offsets.norm(dim=-1, keepdim=True))
        result = strength.sum(), strength * (offsets.relu() if self.broken else offsets)
        CALL_SECONDS.append(clock() - start)
        return result


def timed(call):
    start = clock()
    result = call()
    return clock() - start, result


def overhead():
    model, points = Radial(256, 6).requires_grad_(False), torch.randn(1000, 3)
    for _ in range(3):
        once = statistics.median(timed(lambda x=points: model(x))[0] for _ in range(5))
        points = torch.randn(round(len(points) * 0.05 / once), 3)
    model.requires_grad_(True)
    eq.audit(Radial(8, 1), CLOUD, points)  # imports
    CALL_SECONDS.clear()
    total, report = timed(lambda: eq.audit(model, CLOUD, points))
    inside = sum(CALL_SECONDS)
    row = [
        f"{1e3 * statistics.median(CALL_SECONDS[:20]):.0f} ms",
        report.verdict,
        len(CALL_SECONDS),
    ]
    print_table(["one call", "verdict", "calls", "overhead"], [[*row, f"{total / inside - 1:.1%}"]])


def small():
    """It runs first, so that the first audit pays for Equipact's imports."""
    model, points = Radial(32, 2), torch.randn(20, 3)
    seconds = [timed(lambda: eq.audit(model, CLOUD, points))[0] for _ in range(2)]
    print_table(["first passing audit", "second"], [[f"{s:.2f} s" for s in seconds]])


def scaling():
    rows = []
    for broken in (False, True):
        for count in (1_000, 10_000, 100_000):
            model, points = Radial(8, 1, broken), torch.randn(count, 3)
            eq.audit(model, CLOUD, points[:20])
            seconds, report = timed(lambda m=model, x=points: eq.audit(m, CLOUD, x))
            peak = peak_bytes(lambda m=model, x=points: eq.audit(m, CLOUD, x))
            per_point = f"{1e6 * seconds / count:.0f} µs", f"{peak / count:,.0f} B"
            rows.append([report.verdict, f"{count:,}", f"{seconds:.2f} s", *per_point])
    print_table(["verdict", "points", "time", "time a point", "tensor memory a point"], rows)


def resnet():
    from torchvision.models import resnet50

    model, image = resnet50().eval(), torch.rand(1, 3, 224, 224)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())

    def forward():
        with torch.no_grad():
            return model(image)

    eq.audit(nn.Conv2d(3, 2, 3), "dense-image", image[..., :9, :9])  # imports
    inference, rows = weights + peak_bytes(forward), []
    for group in ("D(1)", "D(4)"):

        def explain(group=group):
            return eq.audit(model, eq.presets.image_classifier(group), image)

        passes = [timed(forward)[0] for _ in range(4)]
        seconds, report = timed(explain)
        once = statistics.median(passes + [timed(forward)[0] for _ in range(4)])
        memory = (weights + peak_bytes(explain)) / inference
        found = f"{report.cause} in {report.suspect.module}"
        rows.append(
            [group, found, report.method["model calls"], f"{seconds / once:.1f}", f"{memory:.2f}"]
        )
    header = ["group", "found", "calls", "time, in forward passes", "memory, over inference's"]
    print_table(header, rows)


if __name__ == "__main__":
    keep_freed_memory()
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (small, overhead, scaling, resnet)}
    for name in sys.argv[1:] or parts:
        parts[name]()
