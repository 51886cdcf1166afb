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
    "queue": "queues.install",
    "subprocess": "children.install",
    "multiprocessing.process": "processes.install",
    "multiprocessing.pool": "processes.install_pool",
    "concurrent.futures.process": "processes.install_executor",
    "http.client": "http_clients.install_http_client",
    "httpcore": "http_clients.install_httpcore",
    "httpcore2": "http_clients.install_httpcore",
    "aiohttp.client_reqrep": "http_clients.install_aiohttp",
    "http.server": "http_servers.install_http_server",
    "starlette.applications": "http_servers.install_starlette",
    "flask.app": "http_servers.install_flask",
    "django.core.handlers.asgi": "http_servers.install_django_asgi",
    "django.core.handlers.wsgi": "http_servers.install_django_wsgi",
    "aiohttp.web_app": "http_servers.install_aiohttp",
}


def install_on_import() -> None:
    for module, carrier in _CARRIERS.items():
        register_post_import_hook(partial(_install, carrier), module)


def _install(carrier: str, module: ModuleType) -> None:
    with shielded(f"following sessions through {module.__name__}"):
        file, _, function = carrier.partition(".")
        getattr(import_module(f"{__name__}.{file}"), function)(module)
