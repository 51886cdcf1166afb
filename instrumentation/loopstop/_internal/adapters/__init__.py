"""One adapter for each library that agents use, installed if and when the host imports that library."""

from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from loopstop._internal.errors import shielded

# Each names both a library and the module here whose `install()` adapts it.
LIBRARIES = ("openai",)


def install_on_import() -> None:
    for library in LIBRARIES:
        register_post_import_hook(_install, library)


def _install(library: ModuleType) -> None:
    with shielded(f"adapting {library.__name__}"):
        import_module(f"{__name__}.{library.__name__}").install()
