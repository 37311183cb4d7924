"""line.py HOST slow|tls: forwards port 4222 to a NATS server on port 4223, slowly or behind a TLS handshake."""

import contextlib
import os
import socket
import ssl
import sys
import threading
import time

SLOW_BYTES_A_SECOND = 20_000


def carry(source: socket.socket, target: socket.socket, is_slow: bool) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2048):
            target.sendall(data)
            time.sleep(len(data) / SLOW_BYTES_A_SECOND if is_slow else 0)
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def serve(client: socket.socket, host: str, mode: str) -> None:
    with contextlib.suppress(OSError):
        if mode == "tls":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(os.path.expanduser("~/nats-cert.pem"), os.path.expanduser("~/nats-key.pem"))
            client = context.wrap_socket(client, server_side=True)
        server = socket.create_connection((host, 4223))
        threading.Thread(target=carry, args=(server, client, mode == "slow"), daemon=True).start()
        carry(client, server, mode == "slow")


if __name__ == "__main__":
    with socket.create_server((sys.argv[1], 4222)) as listener:
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0], *sys.argv[1:]), daemon=True).start()
