import importlib.metadata
import importlib.util
import sys

import pytest

import tilewise.xformers


@pytest.fixture(autouse=True)
def installed():
    finders = list(sys.meta_path)
    tilewise.xformers.install()
    yield
    sys.meta_path[:] = finders
    for name in [name for name in sys.modules if name.split(".")[0] == "xformers"]:
        del sys.modules[name]


def test_install_serves_every_form_of_import():
    import xformers.ops as xops
    from xformers.ops import fmha, index_select_cat, scaled_index_add, unbind  # noqa: F401
    from xformers.ops.fmha.attn_bias import BlockDiagonalMask

    assert xops.memory_efficient_attention is tilewise.xformers.memory_efficient_attention
    assert fmha.BlockDiagonalMask is BlockDiagonalMask


def test_a_library_that_looks_for_the_real_xformers_does_not_find_it():
    assert importlib.util.find_spec("xformers").name == "tilewise.xformers"
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("xformers")
    with pytest.raises(ImportError):
        from xformers.ops import SwiGLU  # noqa: F401
    with pytest.raises(ImportError):
        import xformers.components  # noqa: F401
