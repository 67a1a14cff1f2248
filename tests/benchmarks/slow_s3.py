"""A read-only S3 on loopback that answers after a delay, with far less CPU than moto needs.

python -m tests.benchmarks.slow_s3 FOLDER SECONDS: prints its port; FOLDER's subfolders are buckets.
"""

import asyncio
import functools
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote


def listing(bucket, prefix):
    folder, rows = bucket / prefix, []
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.is_dir():
            rows.append(f"<CommonPrefixes><Prefix>{prefix}{path.name}/</Prefix></CommonPrefixes>")
        else:
            facts = (
                f"<Key>{prefix}{path.name}</Key><Size>{path.stat().st_size}</Size><ETag>1</ETag>"
            )
            rows.append(f"<Contents>{facts}</Contents>")
    content = f"<KeyCount>{len(rows)}</KeyCount>{''.join(rows)}"
    return f"<ListBucketResult>{content}</ListBucketResult>".encode()


@functools.cache
def response(method, place, prefix):
    """Kept in memory, because a real server does not take its CPU time from the workers."""
    path, status, body = Path(sys.argv[1], unquote(place).lstrip("/")), "200 OK", b""
    if prefix is not None:
        body = listing(path, prefix)
    elif path.is_file():
        body = path.read_bytes()
    else:
        status = "404 Not Found"
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    return head + body * (method == "GET")


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.request = transport, b""

    def data_received(self, data):
        self.request += data
        if self.request.endswith(b"\r\n\r\n"):
            (method, target, _), self.request = self.request.decode().split(" ", 2), b""
            place, _, query = target.partition("?")
            prefix = parse_qs(query).get("prefix", [""])[0] if "list-type" in query else None
            asyncio.get_running_loop().call_later(
                float(sys.argv[2]), self.transport.write, response(method, place, prefix)
            )


async def serve():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
