"""A real S3-compatible server on loopback: SeaweedFS, which conda-forge has as `seaweedfs`."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

KEY, SECRET, BUCKET = "local-test-key", "local-test-secret", "data"

_PORTS = (
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
)
_START_SECONDS = 90


def program() -> str | None:
    return os.environ.get("STREAMTRAIN_SEAWEEDFS") or shutil.which("weed")


class S3Server:
    """Use it in a `with` block, and set `environment` for its clients. It keeps its data across a restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(len(_PORTS) + 2)
            ]
            numbers = [it.getsockname()[1] for it in sockets]
        self._ports = dict(zip((*_PORTS, "s3.port.grpc", "s3.port"), numbers, strict=True))
        self.port = numbers[-1]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self) -> Self:
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def files(self) -> Any:
        """An fsspec file system that remembers no listing."""
        import s3fs

        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)

    def start(self) -> None:
        flags = {"dir": self._folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": "users.json"}
        flags |= {
            "master.volumeSizeLimitMB": 1000,
            "volume.max": 20,
            "master.telemetry": "false",
            **self._ports,
        }
        flags |= {"s3.port.iceberg": 0}
        command = [str(program()), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        with (self._folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError):
                socket.create_connection(("127.0.0.1", self.port)).close()
                self.files.makedirs(BUCKET, exist_ok=True)
                self.files.pipe_file(f"{BUCKET}/.ready", b"x")
                return
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'server.log').read_text()[-2000:]}")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def upload(self, folder: Path, name: str) -> str:
        files = (it for it in folder.rglob("*") if it.is_file())
        self.files.pipe({f"{BUCKET}/{name}/{it.relative_to(folder)}": it.read_bytes() for it in files})
        return f"s3://{BUCKET}/{name}"
