"""Moto's S3 as a process on loopback, behind a switch for faults and a log of downloads.

python -m tests.support.s3_server FOLDER: prints its port; FOLDER/faults.json sets the faults.
"""

import contextlib
import json
import logging
import subprocess
import sys
import time
from pathlib import Path

from tests.support.helpers import ROOT

SECRET = "dummy-secret-for-tests"


def serve(folder):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Response
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").disabled = True
    moto, attempts = create_backend_app("s3"), {}

    def app(environ, start_response):
        faults = json.loads((folder / "faults.json").read_text())
        path = environ["PATH_INFO"]
        sent = (environ.get(f"HTTP_{it}", "") for it in ("AUTHORIZATION", "X_AMZ_SECURITY_TOKEN"))
        (folder / "credentials").write_text(" ".join(sent))
        if faults.get("get_only"):  # Without the right to list, S3 does not say what is missing.
            answer = Response.from_app(moto, environ)
            if path.strip("/").count("/") == 0 or answer.status_code == 404 or "expired" in faults:
                answer = Response("<Error><Code>AccessDenied</Code></Error>", 403)
            return answer(environ, start_response)
        if environ["REQUEST_METHOD"] == "GET" and path.count("/") > 1:
            with (folder / "downloads").open("a") as log:
                log.write(f"{path}\n")
            key = (faults.get("round"), path, environ.get("HTTP_RANGE"))
            attempts[key] = attempts.get(key, 0) + 1
            if attempts[key] <= faults.get("times", 0):
                if faults["kind"] == "cut":
                    start_response("200 OK", [("Content-Length", "999"), ("Connection", "close")])
                    return [b"too short"]
                time.sleep(3 if faults["kind"] == "hang" else 0)
                status, code = (
                    ("403 No", "AccessDenied")
                    if faults["kind"] == "denied"
                    else ("503 Busy", "Busy")
                )
                start_response(status, [])
                return [f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>".encode()]
        return moto(environ, start_response)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


@contextlib.contextmanager
def running(folder):
    """Yield the `storage_options` for a new server."""
    (folder / "faults.json").write_text("{}")
    (folder / "downloads").touch()
    command = [sys.executable, "-m", "tests.support.s3_server", str(folder)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield options_for(int(server.stdout.readline()))
        finally:
            server.kill()


def options_for(port):
    return {
        "key": "dummy-key",
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
