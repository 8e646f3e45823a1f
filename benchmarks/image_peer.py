"""The same image networks, built from Equipact's layers and from e2cnn's."""

import warnings
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from e2cnn import gspaces
from e2cnn import nn as enn
from e2cnn.kernels import irreps_basis, utils
from torch import nn

import equipact as eq

warnings.filterwarnings("ignore", module="e2cnn")
# For D(n), e2cnn needs `array(copy=False)` and `ndarray.tostring` as they were in numpy 1.
utils.np = SimpleNamespace(**vars(np) | {"array": lambda value, copy=None: np.array(value)})
irreps_basis.R2FlipsDiscreteRotationsSolution.__hash__ = lambda basis: hash(
    (basis.in_irrep, basis.out_irrep, basis.mu.tobytes(), basis.gamma)
)

WIDE_RESNET = (16, 64, 128, 256)


class Ours:
    """`fields` counts regular fields; a negative number counts scalars."""

    sequential = eq.nn.Sequential
    residual = eq.nn.Residual

    def __init__(self, group):
        self.group = group

    def law(self, fields):
        return fields * eq.regular if fields > 0 else -fields * eq.scalar

    def conv(self, source, target, size, stride=1, padding=0):
        laws = self.law(source), self.law(target)
        return eq.nn.GroupConv2d(
            self.group, *laws, size, stride=stride, padding=padding, bias=False
        )

    def norm(self, fields):
        return eq.nn.FieldBatchNorm2d(self.group, self.law(fields))

    def relu(self, fields):
        return nn.ReLU(inplace=True)

    def max_pool(self, fields):
        return eq.nn.MaxPool2d(self.group, self.law(fields))

    def invariants(self, fields):
        pool = eq.nn.GroupPool2d(self.group, self.law(fields))
        return [pool, eq.nn.GlobalAvgPool2d(self.group, pool.out_law)]

    def network(self, *layers):
        return self.sequential(*layers)


class Theirs:
    sequential = enn.SequentialModule

    def __init__(self, group):
        self.space = (gspaces.FlipRot2dOnR2 if group.mirrors else gspaces.Rot2dOnR2)(group.order)

    def law(self, fields):
        kind = self.space.regular_repr if fields > 0 else self.space.trivial_repr
        return enn.FieldType(self.space, abs(fields) * [kind])

    def conv(self, source, target, size, stride=1, padding=0):
        laws = self.law(source), self.law(target)
        return enn.R2Conv(*laws, size, padding, stride, bias=False)

    def norm(self, fields):
        return enn.InnerBatchNorm(self.law(fields))

    def relu(self, fields):
        return enn.ReLU(self.law(fields), inplace=True)

    def max_pool(self, fields):
        return enn.PointwiseMaxPool(self.law(fields), 2)

    def invariants(self, fields):
        pool = enn.GroupPooling(self.law(fields))
        return [pool, enn.PointwiseAdaptiveAvgPool(pool.out_type, 1)]

    def residual(self, body, shortcut=None):
        return _TheirResidual(body, shortcut or enn.IdentityModule(body.in_type))

    def network(self, *layers):
        return _Unwrapped(self.sequential(*layers))


class _Sum(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class _TheirResidual(_Sum, enn.EquivariantModule):
    def __init__(self, body, shortcut):
        super().__init__(body, shortcut)
        self.in_type, self.out_type = body.in_type, body.out_type

    def evaluate_output_shape(self, shape):
        return self.body.evaluate_output_shape(shape)

    def export(self):
        return _Sum(self.body.export(), self.shortcut.export())


class _Unwrapped(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(enn.GeometricTensor(x, self.layers.in_type)).tensor

    def export(self):
        return self.layers.export()


def small_net(kit):
    """The P4CNN of Cohen and Welling."""
    layers = []
    for index, source in enumerate([-1, 10, 10, 10, 10, 10]):
        layers += [kit.conv(source, 10, 3), kit.norm(10), kit.relu(10)]
        layers += [kit.max_pool(10)] * (index == 1)
    return kit.network(*layers, kit.conv(10, 10, 4), *kit.invariants(10))


def wide_resnet(kit, channels_per_field):
    """WRN-16-4 up to its pooled features, with one field for so many of its plain channels."""
    widths = [round(width / channels_per_field) for width in WIDE_RESNET]
    layers = [kit.conv(-3, widths[0], 3, padding=1)]
    for stride, (source, fields) in zip((1, 2, 2), pairwise(widths), strict=True):

        def activation(fields=fields):
            return kit.norm(fields), kit.relu(fields)

        def convolutions(source, stride, fields=fields):
            first = kit.conv(source, fields, 3, stride, 1)
            return first, *activation(), kit.conv(fields, fields, 3, 1, 1)

        shortcut = kit.conv(source, fields, 1, stride)
        layers += [
            *activation(source),
            kit.residual(kit.sequential(*convolutions(source, stride)), shortcut),
            kit.residual(kit.sequential(*activation(), *convolutions(fields, 1))),
        ]
    return kit.network(*layers, *activation(), *kit.invariants(widths[-1]))
