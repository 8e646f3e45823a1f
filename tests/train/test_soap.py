import torch

from equipact.train.soap import Soap


def minimise(optimizer_type, start, loss, steps, **options):
    weight = start.clone().requires_grad_()
    optimizer = optimizer_type([weight], lr=0.05, betas=(0.95, 0.99), eps=1e-12, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weight).backward()
        optimizer.step()
    return weight.detach()


def test_on_a_vector_it_is_adamw():
    problem = torch.randn(5, dtype=torch.float64), lambda w: w.sin().square().sum(), 25
    torch.testing.assert_close(
        minimise(Soap, *problem, weight_decay=0.1),
        minimise(torch.optim.AdamW, *problem, weight_decay=0.1),
    )


def test_it_beats_adam_where_the_curvature_is_not_along_the_axes():
    inputs = torch.logspace(0, -2, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8)).Q
    best = torch.randn(4, 8)

    def loss(weight):
        return (inputs @ (weight - best).T).square().sum()

    soap, adam = (minimise(kind, torch.zeros(4, 8), loss, 200) for kind in (Soap, torch.optim.Adam))
    assert (soap - best).norm() < 0.5 * (adam - best).norm()
