"""Select the conformance cases that run without `--thorough`."""

import pytest


def sample_parameters(names, strides, select_all=False):
    """Return pytest parameters `(name, *key)` for each of `names` and each key of `strides`.

    The first item of a key is a backend. Every `strides[key]`th name runs by default, or none if
    that is 0. The others are marked slow, unless `select_all` is set.
    """

    def get_marks(index, backend, stride):
        if not (select_all or (stride and index % stride == 0)):
            yield pytest.mark.slow
        if backend == "triton":
            yield pytest.mark.triton

    return [
        pytest.param(name, *key, marks=list(get_marks(index, key[0], stride)))
        for key, stride in strides.items()
        for index, name in enumerate(names)
    ]
