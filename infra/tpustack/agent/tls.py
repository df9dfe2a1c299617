"""Mutual TLS between the agents of one stack. They share one certificate, and trust no other."""

from __future__ import annotations

import socket
import ssl


def context(key_file: str, server: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_cert_chain(key_file)
    made.load_verify_locations(key_file)
    if server:
        made.num_tickets = 0
    return made


def tune(connection: socket.socket) -> None:
    """Send small frames at once, and notice within a minute that an idle peer has rebooted."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 15), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
