import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import equipact as eq
from equipact.ssl import Augment


def with_torchvision(image, row, size, kernel):
    top, left, height, width, flip, brightness, contrast, saturation, hue, grey, sigma = row
    box = map(int, (top, left, height, width))
    view = tv.resized_crop(image, *box, [size, size], antialias=True)
    view = tv.horizontal_flip(view) if flip else view
    view = tv.adjust_contrast(tv.adjust_brightness(view, brightness), contrast)
    view = tv.adjust_hue(tv.adjust_saturation(view, saturation), hue)
    view = tv.rgb_to_grayscale(view, len(view)) if grey else view
    return tv.gaussian_blur(view, [kernel, kernel], [sigma, sigma]) if sigma else view


@pytest.mark.parametrize(
    ("shape", "size", "kernel"),
    [
        ((80, 3, 32, 32), 32, 3),
        ((30, 3, 96, 96), 96, 9),
        ((4, 3, 240, 300), 224, 23),
        ((20, 3, 131, 77), 20, 3),
        ((20, 1, 9, 28), 32, 3),
    ],
)
def test_views_agree_with_torchvision(shape, size, kernel):
    images = torch.rand(shape)
    views, parameters = Augment(size)(images)
    assert views.shape == (*shape[:2], size, size)
    assert 0 <= views.min() <= views.max() <= 1
    for image, view, row in zip(images, views, parameters.tolist(), strict=True):
        expected = with_torchvision(image, row, size, kernel)
        torch.testing.assert_close(view, expected, atol=1e-4 if size > 32 else 2e-5, rtol=0)


def test_any_turn_of_hue_agrees_on_ties_and_pure_colours():
    levels = torch.tensor([0.0, 0.3, 0.5, 1.0])
    image = torch.cartesian_prod(levels, levels, levels).T.reshape(3, 8, 8)
    for hue in torch.linspace(-0.5, 0.5, 25).tolist():
        row = torch.tensor([[0, 0, 8, 8, 0, 1, 1, 1, hue, 0, 0]])
        view = Augment(8).replay(image[None], row)[0]
        torch.testing.assert_close(view, tv.adjust_hue(image, hue), atol=2e-6, rtol=0)


def test_statistics_at_96_pixels_are_the_authors():
    mean, deviation = Augment(96).statistics(96, 96)
    published = {
        "top": (13.1, 11.5),
        "height": (69.8, 14.6),
        "brightness": (1.00, 0.21),
        "hue": (0, 0.052),
        "sigma": (0.54, 0.66),
    }
    for column, (centre, spread) in zip((0, 2, 5, 8, 10), published.values(), strict=True):
        assert mean[column] == pytest.approx(centre, abs=0.03 * spread)
        assert deviation[column] == pytest.approx(spread, rel=0.02)
    assert mean[[4, 9]].tolist() == pytest.approx([0.5, 0.2], abs=0.01)


@pytest.mark.parametrize("shape", [(40, 60), (10, 200)])
def test_crops_are_distributed_as_torchvisions(shape):
    crop, image = v2.RandomResizedCrop(8, scale=(0.2, 1)), torch.empty(3, *shape)
    theirs = torch.tensor([list(crop.make_params([image]).values()) for _ in range(1000)])
    ours = Augment(8).sample(4000, *shape)
    for column in range(4):
        assert ks_2samp(ours[:, column], theirs[:, column], method="asymp").pvalue > 0.002


def test_skipped_steps_record_what_changes_nothing():
    drawn = Augment(32).sample(20_000, 32, 32)
    skipped = (drawn[:, 5:9] == torch.tensor([1, 1, 1, 0])).all(1)
    assert skipped.float().mean() == pytest.approx(0.2, abs=0.01)
    assert (drawn[:, 10] == 0).float().mean() == pytest.approx(0.5, abs=0.015)
    images = torch.rand(1, 3, 32, 32)
    same = Augment(32).replay(images, torch.tensor([[0, 0, 32, 32, 0, 1, 1, 1, 0, 0, 0]]))
    torch.testing.assert_close(same, images)


def test_a_generator_repeats_the_views_and_leaves_the_input_and_global_state_alone():
    images = torch.rand(5, 3, 12, 12)
    before, state = images.clone(), torch.get_rng_state()
    first, second = (Augment(12)(images, torch.Generator().manual_seed(3)) for _ in range(2))
    assert torch.equal(first[0], second[0])
    assert torch.equal(Augment(12).replay(images, first[1]), first[0])
    assert torch.equal(images, before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float32])
def test_type_layout_and_autocast_do_not_change_a_view(dtype):
    images, augment = torch.rand(6, 3, 40, 40).to(dtype), Augment(16)
    expected, parameters = augment(images.float())
    with torch.autocast("cpu"):
        views = augment.replay(images.contiguous(memory_format=torch.channels_last), parameters)
    torch.testing.assert_close(views, expected.to(dtype), atol=1e-5, rtol=0.01)


def test_an_empty_batch_and_a_single_pixel():
    assert Augment(8)(torch.rand(0, 3, 8, 8))[1].shape == (0, 11)
    assert Augment(8)(torch.rand(9, 3, 1, 1))[0].isfinite().all()


@pytest.mark.parametrize(
    ("images", "remedy"),
    [
        (torch.zeros(3, 8, 8), r"image\[None\]"),
        (torch.zeros(2, 8, 8, 3), "permute"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.uint8), "/ 255"),
        (torch.full((2, 3, 8, 8), -1.0), "normalise after"),
        (torch.full((2, 3, 8, 8), torch.nan), r"in \[0, 1\]"),
    ],
)
def test_bad_images_are_refused(images, remedy):
    with pytest.raises(eq.InputError, match=remedy):
        Augment(8)(images)


def test_z_scores_are_not_replayed():
    images, augment = torch.rand(2, 3, 8, 8), Augment(8)
    mean, deviation = augment.statistics(8, 8)
    with pytest.raises(eq.InputError, match=r"Row 0 .* not z-scores"):
        augment.replay(images, (augment(images)[1] - mean) / deviation)
