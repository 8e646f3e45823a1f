"""Random views of a batch of images, each recorded as the numbers that replay it."""

import math

import torch
from torch import Tensor, nn

from equipact.errors import InputError
from equipact.ssl.augment.colour import has_white, jitter_, luminance
from equipact.ssl.augment.geometry import blur, crop_and_flip, flip_and_turn

PARAMETERS = (
    *("top", "left", "height", "width", "flip"),
    *("brightness", "contrast", "saturation", "hue", "grey", "blur"),
)
_TURN = ("turn_cos", "turn_sin")
ASPECT = (3 / 4, 4 / 3)
SIGMA = (0.1, 2.0)
CROP_TRIES = 10
STATISTICS_SAMPLES = 50_000
# A CPU takes this many values at a time, so that they stay in its cache between operations.
CACHED_VALUES = 600_000


class Augment(nn.Module):
    """Crop, flip, jitter, grey and blur a batch on its own device, as torchvision would.

    Float (N, C, H, W) images give (N, C, size, size) views and their (N, 11) raw
    parameters, whose columns `.names` lists. The box is in source pixels, before the flip.
    Jitter runs in the order of its columns. A skipped step records what changes nothing.

    `area` is the crop's share of the image. `strengths` bound the changes of brightness, contrast,
    saturation and hue. `flip`, `jitter`, `grey` and `blur` are probabilities.

    So are `vertical_flip`, which adds a column if above 0, and `turn`, which adds two: the cosine
    and sine of an anticlockwise turn by 0, 90, 180 or 270 degrees, after the flips.

    Grey and colour images lie in [0, 1]. Other numbers of bands may have any values, and no hue.

    >>> augment, images = Augment(32), torch.rand(4, 3, 48, 64)
    >>> views, parameters = augment(images)
    >>> torch.equal(augment.replay(images, parameters), views)
    True
    """

    names: tuple[str, ...] = PARAMETERS

    def __init__(
        self,
        size: int,
        *,
        area: tuple[float, float] = (0.2, 1.0),
        flip: float = 0.5,
        jitter: float = 0.8,
        strengths: tuple[float, float, float, float] = (0.4, 0.4, 0.4, 0.1),
        grey: float = 0.2,
        blur: float = 0.5,
        vertical_flip: float = 0.0,
        turn: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(size, int) or size < 2:
            raise InputError(f"size is the side of a square view, from 2 pixels up; got {size!r}.")
        if not 0 < area[0] <= area[1] <= 1:
            raise InputError(f"area must be (least, most), both above 0 and at most 1; got {area}.")
        chances = {"flip": flip, "jitter": jitter, "grey": grey, "blur": blur}
        for name, chance in (chances | {"vertical_flip": vertical_flip, "turn": turn}).items():
            if not 0 <= chance <= 1:
                raise InputError(f"{name} is a probability, from 0 to 1; got {chance}.")
        if len(strengths) != 4 or not all(0 <= s <= 1 for s in (*strengths, 2 * strengths[-1])):
            raise InputError(
                "strengths must be brightness, contrast and saturation from 0 to 1, then hue from "
                f"0 to 0.5; got {strengths}."
            )
        self.size, self.area, self.strengths = size, area, strengths
        self.flip, self.jitter, self.grey, self.blur = flip, jitter, grey, blur
        self.vertical_flip, self.turn = vertical_flip, turn
        self.names = PARAMETERS + ("vertical_flip",) * (vertical_flip > 0) + _TURN * (turn > 0)
        self.kernel_size = max(3, size // 10 | 1)

    def forward(
        self, images: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        _check_images(images)
        parameters = self.sample(len(images), *images.shape[2:], generator=generator)
        return self._apply_views(images, parameters), parameters.to(images.device)

    def replay(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Return the views that these raw parameters describe."""
        _check_images(images)
        _check_parameters(parameters, images, self.names)
        return self._apply_views(images, parameters)

    def original(self, images: Tensor) -> Tensor:
        """Return the whole images at the size of a view, otherwise unchanged."""
        _check_images(images)
        if images.shape[2:] == (self.size, self.size):
            return images
        return nn.functional.interpolate(images, self.size, mode="bilinear", antialias=True)

    def sample(
        self, count: int, height: int, width: int, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw `count` rows of parameters for images of this height and width, on the CPU."""

        def uniform(low: float, high: float, columns: int) -> Tensor:
            device = generator.device if generator else "cpu"
            drawn = torch.rand(count, columns, generator=generator, device=device).cpu()
            return low + (high - low) * drawn

        area = uniform(*self.area, CROP_TRIES) * (height * width)
        aspect = uniform(math.log(ASPECT[0]), math.log(ASPECT[1]), CROP_TRIES).exp()
        tries = torch.stack([area / aspect, area * aspect], 2).sqrt().round()
        source = tries.new_tensor([height, width])
        found, first = ((tries > 0) & (tries <= source)).all(2).max(1)
        # When no try fits, the crop is the largest central box of a legal shape.
        central = torch.minimum(source, tries.new_tensor([width / ASPECT[0], height * ASPECT[1]]))
        sides = torch.where(found[:, None], tries[torch.arange(count), first], central.round())
        room = source - sides
        corner = torch.minimum(uniform(0, 1, 2) * (room + 1), room)
        corner = torch.where(found[:, None], corner, room / 2).floor()
        chances = tries.new_tensor([self.flip, self.jitter, self.grey, self.blur])
        flip, jitter, grey, blurred = (uniform(0, 1, 4) < chances).to(tries.dtype).split(1, dim=1)
        changes = jitter * uniform(-1, 1, 4) * tries.new_tensor(self.strengths)
        colour = tries.new_tensor([1, 1, 1, 0]) + changes
        columns = [corner, sides, flip, colour, grey, blurred * uniform(*SIGMA, 1)]
        if self.vertical_flip:
            columns.append((uniform(0, 1, 1) < self.vertical_flip).to(tries.dtype))
        if self.turn:
            angle = (uniform(0, 1, 1) < self.turn) * uniform(0, 4, 1).floor() * math.pi / 2
            columns += [angle.cos().round(), angle.sin().round()]
        return torch.cat(columns, 1)

    def statistics(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Return the mean and deviation that z-score parameters. A constant's deviation is 1."""
        generator = torch.Generator().manual_seed(0)
        drawn = self.sample(STATISTICS_SAMPLES, height, width, generator=generator)
        deviation, mean = torch.std_mean(drawn, dim=0)
        return mean, torch.where(deviation > 0, deviation, 1)

    def resized(self, size: int) -> "Augment":
        """Return the same augmentation with views of another size."""
        names = ("area", "flip", "jitter", "strengths", "grey", "blur", "vertical_flip", "turn")
        return Augment(size, **{name: getattr(self, name) for name in names})

    def extra_repr(self) -> str:
        return str(self.size)

    @torch.no_grad()
    def _apply_views(self, images: Tensor, parameters: Tensor) -> Tensor:
        count, channels = images.shape[:2]
        views = images.new_empty(count, channels, self.size, self.size)
        # Half precision cannot tell neighbouring pixel coordinates apart.
        dtype = torch.promote_types(images.dtype, torch.float32)
        parameters = parameters.to(images.device, dtype)
        step = max(1, CACHED_VALUES // (channels * self.size**2) if images.is_cpu else count)
        with torch.autocast(images.device.type, enabled=False):
            for start in range(0, count, step):
                part = slice(start, start + step)
                views[part] = self._view(images[part].to(dtype), parameters[part])
        return views

    def _view(self, images: Tensor, parameters: Tensor) -> Tensor:
        views = crop_and_flip(images, parameters[:, :4], parameters[:, 4], self.size)
        if self.vertical_flip or self.turn:
            named, zero = dict(zip(self.names, parameters.T, strict=True)), 0 * parameters[:, 0]
            views = flip_and_turn(views, *(named.get(n, zero) for n in ("vertical_flip", *_TURN)))
        jitter_(views, parameters[:, 5:9])
        grey, blurred = parameters[:, 9].nonzero()[:, 0], parameters[:, 10].nonzero()[:, 0]
        chosen = views.index_select(0, grey)
        views.index_copy_(0, grey, luminance(chosen).expand_as(chosen))
        chosen = blur(views.index_select(0, blurred), parameters[blurred, 10], self.kernel_size)
        return views.index_copy_(0, blurred, chosen.clamp_(max=1) if has_white(views) else chosen)


def _looks_channels_last(images: Tensor) -> bool:
    return images.shape[3] in (1, 3) and not has_white(images)


def _check_images(images: Tensor) -> None:
    if (
        not isinstance(images, Tensor)
        or images.ndim != 4
        or not images.shape[1]
        or _looks_channels_last(images)
    ):
        got = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(
            f"Images must be a tensor of shape (N, C, H, W), got {got}. For one image use "
            "image[None], and for channels last images.permute(0, 3, 1, 2)."
        )
    if not images.is_floating_point():
        raise InputError(f"Images must be floats in [0, 1], got {images.dtype}. Use images / 255.")
    least, most = map(float, images.detach().aminmax()) if images.numel() else (0, 0)
    if has_white(images) and not -0.01 <= least <= most <= 1.01:
        raise InputError(
            f"Images must lie in [0, 1], got {least:.3g} to {most:.3g}. Divide 8-bit values by "
            "255, and normalise after augmenting."
        )


def _check_parameters(parameters: Tensor, images: Tensor, names: tuple[str, ...]) -> None:
    if parameters.shape != (len(images), len(names)):
        raise InputError(
            f"{len(images)} images need parameters of shape ({len(images)}, {len(names)}), "
            f"got {tuple(parameters.shape)}."
        )
    corner, sides = parameters[:, :2], parameters[:, 2:4]
    signed = torch.tensor([name in ("hue", *_TURN) for name in names], device=parameters.device)
    legal = (
        parameters.isfinite().all(1)
        & ((sides >= 1) & (corner + sides <= sides.new_tensor(images.shape[2:]))).all(1)
        & (parameters[:, 8].abs() <= 0.5)
        & ((parameters >= 0) | signed).all(1)
    )
    if not legal.all():
        row = int(legal.int().argmin())
        values = ", ".join(f"{n} {v:.3g}" for n, v in zip(names, parameters[row], strict=True))
        raise InputError(
            f"Row {row} describes no view of a {images.shape[2]} x {images.shape[3]} image: "
            f"{values}. Give raw parameters, not z-scores, and images of the size they came from."
        )
