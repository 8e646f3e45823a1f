import copy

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


def test_batches_and_stacks_change_no_matrix_s_updates():
    start, best = torch.randn(2, 4, 3, 5, dtype=torch.float64)
    inputs = torch.randn(45, 5, 7, dtype=torch.float64)

    def trained(weights, targets, stacks=()):
        optimizer = Soap(weights, lr=0.05, refresh=10, stacks=stacks)
        for number, x in enumerate(inputs):
            optimizer.zero_grad()
            sum(
                ((w - t) @ x).square().sum() for w, t in zip(weights, targets, strict=True)
            ).backward()
            optimizer.step()
            if number == 15:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return torch.cat([weight.detach().view(-1, 3, 5) for weight in weights])

    alone = [trained([w.clone().requires_grad_()], [t]) for w, t in zip(start, best, strict=True)]
    weights = [w.clone().requires_grad_() for w in (start[0], start[1:3], start[3])]
    together = trained(weights, (best[0], best[1:3], best[3]), stacks=[weights[1]])
    torch.testing.assert_close(together, torch.cat(alone))
