"""Tiny runs, and the command line."""

import shlex

from equipact import cli
from equipact.train import train

TINY = {"width": 2, "experts": 2, "steps": 2, "batch_size": 8, "precision": "32"}


def trained(data, out="run", **settings):
    return train("star", out, data=data, progress=False, **TINY | settings)


def command(text):
    return cli.run(shlex.split(text))
