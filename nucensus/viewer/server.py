"""The viewer's process: its stored port and token, its socket and the browser."""

import logging
import secrets
import socket
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs
import uvicorn
import xxhash
from pydantic import BaseModel, Field, ValidationError

from nucensus.errors import InputError
from nucensus.formats.atomic import write_text
from nucensus.viewer.access_control import LOOPBACK_ADDRESS, AccessControl
from nucensus.viewer.catalog import Catalog
from nucensus.viewer.routes import create_app

log = logging.getLogger(__name__)


class Address(BaseModel):
    """The port and token of one results directory. Port 0 stands for any free port."""

    port: int = Field(default=0, ge=0, le=65535)
    token: str = Field(default_factory=lambda: secrets.token_hex(24), pattern=r"^[0-9a-f]{48}$")

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK_ADDRESS}:{self.port}/{self.token}/"


def serve_results(results_directory: Path, *, port: int | None = None, open_browser: bool = True) -> None:
    """Serve the viewer for ``results_directory`` on loopback until the process is interrupted.

    ``port`` defaults to that of the previous run on the same directory. If that run is still serving, its URL is
    printed and the function returns.
    """
    catalog = Catalog(results_directory)
    address_path = _create_config_directory() / f"{xxhash.xxh3_64_hexdigest(bytes(catalog.directory))}.json"
    try:
        lock = filelock.FileLock(address_path.with_suffix(".lock")).acquire(blocking=False)
    except filelock.Timeout:
        address = _read_address(address_path)
        if port not in (None, address.port):
            raise InputError(f"a viewer of {results_directory} is running on port {address.port}; stop it") from None
        log.info("A viewer of these results is already running at %s", address.url)
        if open_browser:
            _open_browser(address, address_path)
        return

    with lock:
        listener, address = _bind_socket(_read_address(address_path), port)
        with listener:
            write_text(address_path, address.model_dump_json())
            config = configure_server(catalog, address)
            with suppress(KeyboardInterrupt):
                log.info("Viewer: %s\nPress Ctrl-C to stop it.", address.url)
                if open_browser:
                    threading.Thread(target=_open_browser, args=(address, address_path), daemon=True).start()
                uvicorn.Server(config).run([listener])


def configure_server(catalog: Catalog, address: Address) -> uvicorn.Config:
    """Return the guarded application. There is no access log, since it would hold the token."""
    app = AccessControl(create_app(catalog), address.token, address.port)
    return uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=3
    )


def _create_config_directory() -> Path:
    directory = platformdirs.user_config_path("nucensus") / "viewer"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.chmod(0o700)
    return directory


def _read_address(path: Path) -> Address:
    try:
        return Address.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return Address()


def _bind_socket(stored: Address, requested_port: int | None) -> tuple[socket.socket, Address]:
    """Listen on ``requested_port``, or else on the stored port, or else on any port."""
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, stored.port if requested_port is None else requested_port))
    except OSError as error:
        if requested_port is not None:
            raise InputError(f"cannot listen on --port {requested_port}: {error.strerror}") from error
        # An old link would send its token to the program that now has the port, so the token changes too.
        log.warning("port %d is in use, so the URL has changed and earlier links no longer work", stored.port)
        listener, stored = socket.create_server((LOOPBACK_ADDRESS, 0)), Address()
    return listener, Address(port=listener.getsockname()[1], token=stored.token)


def _open_browser(address: Address, address_path: Path) -> None:
    """Open a private file that redirects to the viewer, because other users can read a browser's command line."""
    redirect_path = address_path.with_suffix(".html")
    write_text(redirect_path, f'<!doctype html><meta http-equiv="refresh" content="0;url={address.url}">\n')
    webbrowser.open(redirect_path.as_uri())
