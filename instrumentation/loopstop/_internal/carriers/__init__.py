"""Carriers take a session along wherever its work goes. Each is installed on its library's import."""

from functools import partial
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from loopstop._internal.errors import shielded

# The host's module, and the module and function here that adapt it.
_CARRIERS = {
    "threading": "threads.install",
    "concurrent.futures.thread": "threads.install_executor",
}


def install_on_import() -> None:
    for module, carrier in _CARRIERS.items():
        register_post_import_hook(partial(_install, carrier), module)


def _install(carrier: str, module: ModuleType) -> None:
    with shielded(f"following sessions through {module.__name__}"):
        file, _, function = carrier.partition(".")
        getattr(import_module(f"{__name__}.{file}"), function)(module)
