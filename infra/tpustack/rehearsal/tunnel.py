"""Stands in for `gcloud compute start-iap-tunnel`: joins standard input and output to ADDRESS PORT."""

import os
import select
import socket
import sys


def main() -> None:
    try:
        with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([0, connection.fileno()], [], [])[0][0]
                data = os.read(source, 1 << 16)
                if not data:
                    return
                while data:
                    data = data[os.write(1 if source else connection.fileno(), data) :]
    except OSError as error:
        sys.exit(f"tunnel to {sys.argv[1]}: {error.strerror}")


if __name__ == "__main__":
    main()
