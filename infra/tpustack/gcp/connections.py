"""Kept HTTP connections, through the user's proxy if there is one.

This is the standard library's client and not requests, because workers run it too.
"""

from __future__ import annotations

import base64
import os
import select
import ssl
import threading
import time
from contextlib import contextmanager
from functools import lru_cache
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Iterator
from urllib.parse import SplitResult, unquote, urlsplit

from tpustack.gcp.context import Cloud

_TIMEOUT = 60
_LONGEST_IDLE = 30  # a NAT may drop an idle connection without a word

_idle: dict[tuple[str, str | None], list[tuple[float, HTTPConnection]]] = {}
_lock = threading.Lock()


class ProxyError(OSError):
    pass


@contextmanager
def request(
    cloud: Cloud, method: str, url: str, headers: dict[str, str], body: Iterator[bytes] | None
) -> Iterator[HTTPResponse]:
    """Send a request and yield its reply. The connection is kept if the reply is read to its end."""
    parts = urlsplit(url)
    proxy = _proxy_for(parts) if cloud.use_proxy else None
    key = (parts.netloc, proxy)
    connection = _take(key) or _open(parts, proxy, cloud.ca_file)
    try:
        connection.request(method, f"{parts.path}?{parts.query}" if parts.query else parts.path, body, headers)
        reply = connection.getresponse()
        yield reply
    except BaseException:
        connection.close()
        raise
    if reply.isclosed() and not reply.will_close:
        with _lock:
            _idle.setdefault(key, []).append((time.monotonic(), connection))
    else:
        connection.close()


def _take(key: tuple[str, str | None]) -> HTTPConnection | None:
    with _lock:
        kept = _idle.get(key, [])
        while kept:
            since, connection = kept.pop()
            if time.monotonic() - since < _LONGEST_IDLE and not is_readable(connection.sock.fileno()):
                return connection
            connection.close()
    return None


def is_readable(descriptor: int) -> bool:
    """On an idle connection, this means that the other end has closed it."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


def _proxy_for(parts: SplitResult) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    if parts.scheme != "https" or proxy_bypass(parts.netloc):
        return None
    proxies = getproxies()
    return proxies.get("https") or proxies.get("all")


def _open(parts: SplitResult, proxy: str | None, ca_file: str | None) -> HTTPConnection:
    if parts.scheme == "http":
        return HTTPConnection(parts.netloc, timeout=_TIMEOUT)
    if not proxy:
        return HTTPSConnection(parts.netloc, timeout=_TIMEOUT, context=_tls_context(ca_file))
    via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    connection = HTTPSConnection(via.hostname or "", via.port or 80, timeout=_TIMEOUT, context=_tls_context(ca_file))
    headers = {}
    if via.username:
        login = f"{unquote(via.username)}:{unquote(via.password or '')}"
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    connection.set_tunnel(parts.netloc, headers=headers)
    try:
        connection.connect()
    except ssl.SSLError:
        raise
    except OSError as error:
        raise ProxyError(str(error)) from None
    return connection


@lru_cache(maxsize=None)
def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    if ca_file and os.path.isdir(ca_file):
        return ssl.create_default_context(capath=ca_file)
    return ssl.create_default_context(cafile=ca_file)
