"""HTTP by hand, for clients that no library would be."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager


def head(path, length, *headers):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length}", *headers, "", ""]).encode()


def raw_request(path, **body):
    return head(path, len(content := json.dumps(body).encode()), "Connection: close") + content


@asynccontextmanager
async def raw_client(gateway, data=b""):
    """It reads only when told to, and its buffer is small."""
    (own := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    own.connect(("127.0.0.1", int(gateway.url.rpartition(":")[2])))
    reader, writer = await asyncio.open_connection(sock=own)
    try:
        writer.write(data)
        yield reader, writer
    finally:
        writer.transport.abort()


async def read_to_end(reader):
    data = bytearray()
    try:
        while piece := await asyncio.wait_for(reader.read(2**20), 20):
            data += piece
    except ConnectionResetError:
        pass
    return data
