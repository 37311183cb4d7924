"""nats.py HOST SUBJECT: sends standard input as one request to a NATS server, and prints the reply."""

import socket
import sys


def request(host: str, subject: str, payload: bytes) -> bytes:
    with socket.create_connection((host, 4222), timeout=20) as connection, connection.makefile("rwb") as server:
        server.write(b'CONNECT {"verbose": false}\r\nSUB reply 1\r\n')
        server.write(f"PUB {subject} reply {len(payload)}\r\n".encode() + payload + b"\r\n")
        server.flush()
        for line in server:
            if line.startswith(b"MSG "):
                return server.read(int(line.split()[-1]))
    raise ConnectionError("the server gave no reply")


if __name__ == "__main__":
    print(request(sys.argv[1], sys.argv[2], sys.stdin.buffer.read()).decode())
