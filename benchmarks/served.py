"""Runs `mantissa serve` on a free port of the loopback address."""

import http.client
import json
import subprocess
import time
from pathlib import Path
from typing import Any, Self

from runs import MANTISSA


class Server:
    def __init__(self, model: Path, *flags: object) -> None:
        command = [MANTISSA, "serve", "--model", str(model), "--port", "0", "--device", "cpu", *map(str, flags)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        lines = []
        for line in self.process.stderr or []:
            lines.append(line)
            if line.startswith("serving"):
                self.url = line.split()[1]
                return
        raise SystemExit("".join(lines))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        if self.process.wait() != 0:
            raise SystemExit(f"the server ended with status {self.process.returncode}")

    def send(self, body: dict[str, Any] | None, path: str = "/v1/completions") -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.url.split("/")[2])
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        return connection

    def ask(self, body: dict[str, Any] | None, path: str = "/v1/completions") -> str:
        connection = self.send(body, path)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        if response.status != 200:
            raise SystemExit(text)
        return text

    def timed(self, body: dict[str, Any]) -> float:
        start = time.perf_counter()
        self.ask(body)
        return time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        lines = (line.split() for line in self.ask(None, "/metrics").splitlines() if not line.startswith("#"))
        return {name.removeprefix("mantissa_"): float(value) for name, value in lines}

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmRSS:")[1].split()[0])
