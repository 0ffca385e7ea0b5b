"""Servers on loopback: S3, Google's storage, a folder over HTTP, and a proxy that delays, fails and cuts requests."""

import asyncio
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests.support.layouts import ROOT, free_port

MINIO = ROOT / ".venv-s3/bin/minio"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "dummy-user", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


@contextmanager
def serving(command, port, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=ROOT, **options) as process:
        try:
            while True:
                assert process.poll() is None, f"{command} ended"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


@contextmanager
def s3_server(folder):
    port = free_port()
    settings = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), CREDENTIALS.values(), strict=True))
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "1", "HOME": str(folder)}
    command = [MINIO, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    with serving(command, port, env=os.environ | settings, stderr=subprocess.DEVNULL):
        for _ in range(600):
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"):
                break
            time.sleep(0.1)
        yield port


def gcs_server(folder):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "-d",
        folder,
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    return serving([*command, "--default-bucket=bucket", "--in-memory", "--quiet"], port)


def http_server(folder):
    port = free_port()
    return serving([sys.executable, "-m", __name__, "http", port, folder], port)


def proxy(target, log, latency=0.0, faults=0.0):
    """It appends a word to `log` for each request: `passed`, `failed` or `cut`."""
    port = free_port()
    return serving([sys.executable, "-m", __name__, "proxy", port, target, latency, faults, log], port)


async def _proxy(port, target, latency, faults, log):
    draws = random.Random(0)

    async def connection(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", target, limit=2**20)
        cut = False

        async def back():
            with suppress(OSError):
                while (data := await answers.read(2**20)) and not cut:
                    writer.write(data)
                    await writer.drain()
                writer.write(data[:-1])
            writer.close()

        returning = asyncio.create_task(back())
        with suppress(OSError):
            while data := await reader.read(2**20):
                if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    await asyncio.sleep(latency)
                    fate = draws.choice(["failed", "cut"]) if draws.random() < faults else "passed"
                    print(fate, file=log, flush=True)
                    cut = fate == "cut"
                    if fate == "failed":
                        writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
                        break
                requests.write(data)
        returning.cancel()
        requests.close()
        writer.close()

    await (await asyncio.start_server(connection, "127.0.0.1", port, backlog=512)).serve_forever()


if __name__ == "__main__":
    kind, port, *rest = sys.argv[1:]
    if kind == "proxy":
        with open(rest[3], "a") as requests_log:
            asyncio.run(_proxy(int(port), int(rest[0]), float(rest[1]), float(rest[2]), requests_log))
    else:
        from aiohttp import web

        application = web.Application()
        application.router.add_static("/", rest[0], show_index=True)
        web.run_app(application, host="127.0.0.1", port=int(port))
