"""A read-only S3 on loopback that answers after a delay, with far less CPU than moto needs.

python -m tests.benchmarks.slow_s3 FOLDER SECONDS: prints its port; FOLDER's subfolders are buckets.
"""

import asyncio
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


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


async def answer(reader, writer):
    while request := await reader.readline():
        await reader.readuntil(b"\r\n\r\n")
        method, target, _ = request.decode().split()
        url = urlsplit(target)
        path, status, body = Path(sys.argv[1], unquote(url.path).lstrip("/")), "200 OK", b""
        if "list-type" in url.query:
            body = listing(path, parse_qs(url.query).get("prefix", [""])[0])
        elif path.is_file():
            body = path.read_bytes()
        else:
            status = "404 Not Found"
        await asyncio.sleep(float(sys.argv[2]))
        head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        writer.write(head + body * (method == "GET"))
    writer.close()


async def serve():
    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
