"""The listening socket. It is opened before the model loads, so that a port in use costs no wait."""

import errno
import ipaddress
import os
import socket

from ...errors import OptionError


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError(f"--host is {host!r}, which names no address. Try 127.0.0.1, or 0.0.0.0 for all.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        remedy = "Choose another --host"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            remedy = "Choose another --port; 0 takes any free one"
        raise OptionError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}. {remedy}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
