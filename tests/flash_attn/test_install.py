import ast
import importlib.metadata
import importlib.util
import sys
import types
from pathlib import Path

import pytest

import tilewise


@pytest.fixture(autouse=True)
def without_flash_attn():
    importlib.import_module("tilewise.flash_attn")

    def remove():
        names = [name for name in sys.modules if name.split(".")[0] == "flash_attn"]
        return {name: sys.modules.pop(name) for name in names}

    present, finders = remove(), list(sys.meta_path)
    yield
    sys.meta_path[:] = finders
    remove()
    sys.modules.update(present)


def test_install_serves_every_form_of_import():
    tilewise.flash_attn.install()
    tilewise.flash_attn.install()
    import flash_attn.layers.rotary
    from flash_attn.bert_padding import unpad_input
    from flash_attn.flash_attn_interface import flash_attn_func

    assert flash_attn is tilewise.flash_attn and flash_attn.__version__.startswith("2.8")
    assert flash_attn_func is flash_attn.flash_attn_func
    assert unpad_input.__module__ == "tilewise.flash_attn.bert_padding"
    assert flash_attn.layers.rotary.__name__ == "tilewise.flash_attn.layers.rotary"
    assert all(importlib.util.find_spec(f"flash_attn{name}") for name in ("", ".layers.rotary"))
    with pytest.raises(ImportError):
        import flash_attn.ops


def test_transformers_can_still_probe_for_flash_attn():
    probes = pytest.importorskip("transformers.utils.import_utils")
    tilewise.flash_attn.install()
    assert probes._is_package_available("flash_attn", return_version=True)[0]


@pytest.mark.parametrize("imported_first", [True, False])
def test_a_library_that_asks_who_provides_flash_attn_gets_an_answer(imported_first, monkeypatch):
    """transformers 5.5 lists the distributions on import, and looks up any module that it finds."""
    probes = types.SimpleNamespace(PACKAGE_DISTRIBUTION_MAPPING={})
    monkeypatch.setitem(sys.modules, "transformers.utils.import_utils", probes)
    monkeypatch.setattr(sys, "path", [])  # since listing the real ones is slow
    tilewise.flash_attn.install()
    if not imported_first:
        probes.PACKAGE_DISTRIBUTION_MAPPING = importlib.metadata.packages_distributions()
    (provider,) = probes.PACKAGE_DISTRIBUTION_MAPPING["flash_attn"]
    assert provider == "tilewise.flash_attn" and importlib.metadata.version(provider) == "2.8.3"


def test_install_will_not_replace_a_flash_attn_in_use():
    original = sys.modules["flash_attn"] = types.ModuleType("flash_attn")
    with pytest.raises(RuntimeError, match="before any import"):
        tilewise.flash_attn.install()
    assert sys.modules["flash_attn"] is original and "flash_attn.layers" not in sys.modules


def test_only_public_names_of_tilewise_are_imported():
    files = Path(tilewise.flash_attn.__file__).parent.rglob("*.py")
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
    }
    used = {name.split(".")[1] for name in imported if name.startswith("tilewise.")}
    assert "attention" in used and used <= {*tilewise.__all__, "flash_attn", "alias"}
