"""Makes this package importable as `flash_attn`."""

from tilewise.alias import install_alias


def install() -> None:
    """Make `import flash_attn` and its submodules give this package, for the rest of the process.

    Raises:
        RuntimeError: if another `flash_attn` has been imported, since its users would keep it.
    """
    install_alias("flash_attn", ("bert_padding", "flash_attn_interface", "layers", "layers.rotary"))
