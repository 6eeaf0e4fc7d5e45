"""Servers in their own processes, and a small client for them."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


@contextmanager
def _process(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def our_server(folder: Path, *flags: object) -> Iterator[str]:
    """The URL of `mamba2-npu serve`, whose model is named "model".

    It does not speculate, since random weights repeat themselves and drafts would flatter it.
    """
    flags += ("--no-speculate",)
    command = [sys.executable, "-m", "mamba2_npu", "serve", folder, "--port=0", "--served-model-name=model", *flags]
    with _process(command, stderr=subprocess.PIPE) as process:
        lines = []
        for line in process.stderr:
            if line.startswith("Serving"):
                yield line.split()[-1].removesuffix("/v1")
                return
            lines.append(line)
        raise SystemExit("".join(lines))


@contextmanager
def llama_server(programs: Path, path: Path, *flags: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [programs / "llama-server", "-m", path, "--host", "127.0.0.1", "--port", port, *flags]
    with _process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        url = f"http://127.0.0.1:{port}"
        while process.poll() is None:
            with suppress(ConnectionError), closing(send(url, "/health")) as connection:
                if connection.getresponse().status == 200:
                    break
            time.sleep(0.1)
        else:
            raise SystemExit(f"This command ended with status {process.returncode}: {' '.join(map(str, command))}")
        yield url


def send(
    url: str, path: str, body: dict[str, Any] | bytes | None = None, length: int = 0
) -> http.client.HTTPConnection:
    """The connection, on which the answer has not been read. `length` overrides the body's declared length."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"content-type": "application/json"} | ({"content-length": str(length)} if length else {})
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """A stream's chunks, or the one object of a response that is not a stream."""
    if not response.headers["content-type"].startswith("text/event-stream"):
        yield json.load(response)
        return
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
    raise ConnectionError("the stream ended without [DONE]")
