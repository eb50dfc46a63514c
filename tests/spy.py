"""Proof that a drop-in really calls tilewise, and with what."""

from contextlib import contextmanager
from unittest import mock

import torch

import tilewise

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@contextmanager
def spy():
    """Yields a list that gets the name and the options, None aside, of each call that returns."""
    calls = []

    def watch(function):
        def watched(*args, **options):
            result = function(*args, **options)
            given = {name: x for name, x in options.items() if x is not None}
            calls.append({"function": function.__name__, **given})
            return result

        return watched

    names = ("attention", "varlen_attention")
    with mock.patch.multiple(tilewise, **{name: watch(getattr(tilewise, name)) for name in names}):
        yield calls
