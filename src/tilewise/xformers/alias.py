"""Makes this package importable as `xformers`."""

from tilewise.alias import install_alias


def install() -> None:
    """Make `import xformers` and its submodules give this package, for the rest of the process.

    No distribution named xformers appears, so libraries that look for one, such as diffusers, keep
    their own attention. Importing a name that this package lacks raises `ImportError`.

    Raises:
        RuntimeError: if another `xformers` has been imported, since its users would keep it.
    """
    install_alias("xformers", ("ops", "ops.fmha", "ops.fmha.attn_bias", "ops.indexing"))
