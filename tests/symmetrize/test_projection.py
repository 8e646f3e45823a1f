import pytest
import torch
from torch.nn.functional import conv2d
from torch.testing import assert_close

import equipact as eq
from equipact.symmetrize import project_filter, project_linear


def test_a_stretch_becomes_its_mean():
    stretch = torch.diag(torch.tensor([2.0, 1.0]))
    assert_close(project_linear(stretch, "C(4)", "vector", "vector"), 1.5 * torch.eye(2))
    assert_close(project_linear(stretch, "C(2)", "vector", "vector"), stretch)


def test_continuous_groups_leave_what_schurs_lemma_allows():
    weight = torch.randn(3, 3, dtype=torch.float64)
    isotropic = weight.trace() / 3 * torch.eye(3).double()
    assert_close(project_linear(weight, "O(3)", "vector", "vector"), isotropic, atol=1e-13, rtol=0)
    assert_close(project_linear(weight, "SO(3)", "vector", "pseudovector"), isotropic)
    assert project_linear(weight, "O(3)", "vector", "pseudovector").abs().max() < 1e-13


@pytest.mark.parametrize(("law", "channels", "dimension"), [("scalar", 1, 3), ("vector", 2, 2)])
def test_filters_span_the_space_that_characters_give(law, channels, dimension):
    filters = [
        project_filter(torch.randn(channels, 1, 3, 3), "D(4)", "scalar", law) for _ in range(9)
    ]
    assert torch.linalg.matrix_rank(torch.stack(filters).flatten(1), rtol=1e-5) == dimension


def test_a_projected_filter_convolves_equivariantly():
    kernel = project_filter(torch.randn(2, 1, 4, 4), "C(4)", "scalar", "vector")
    images = torch.rand(1, 1, 7, 8)
    right, down = conv2d(images, kernel).rot90(1, (-2, -1)).unbind(1)
    assert_close(conv2d(images.rot90(1, (-2, -1)), kernel), torch.stack([down, -right], 1))
    assert_close(project_filter(kernel, "C(4)", "scalar", "vector"), kernel)


def test_misfits_are_named():
    with pytest.raises(eq.ContractError, match=r"\(outputs, inputs\) = \(4, 2\)"):
        project_linear(torch.zeros(2, 4), "C(4)", "vector", "regular")
    with pytest.raises(eq.ContractError, match="off their grid"):
        project_filter(torch.zeros(1, 1, 3, 3), "C(8)", "scalar", "scalar")
    with pytest.raises(eq.ContractError, match="square"):
        project_filter(torch.zeros(1, 1, 3, 5), "C(4)", "scalar", "scalar")
