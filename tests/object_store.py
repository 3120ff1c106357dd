"""A real S3 server on loopback, and a fixture that runs a test against both kinds of `storage`."""

import secrets
import subprocess
from contextlib import suppress

import pytest
from conftest import find_free_port, find_tool, wait_until

from graphsage_dist.utils.object_store import StorageDirectory, _get_s3_file_system

PORT_OPTIONS = [f"-{service}.port{suffix}" for service in ("master", "volume", "filer") for suffix in ("", ".grpc")]


def create_bucket(endpoint_url, bucket):
    """Return True once the server has created `bucket` and accepts a write to it."""
    from pyarrow.fs import S3FileSystem

    with suppress(OSError):
        s3 = S3FileSystem(endpoint_override=endpoint_url, allow_bucket_creation=True)
        s3.create_dir(bucket)
        with s3.open_output_stream(f"{bucket}/probe") as stream:
            stream.write(b"probe")
        return True
    return False


@pytest.fixture(scope="module")
def s3_bucket(tmp_path_factory):
    """The address of a bucket in SeaweedFS. The AWS environment variables refer to that server during the tests."""
    port = find_free_port()
    command = [
        find_tool("weed"),
        "server",
        f"-dir={tmp_path_factory.mktemp('s3')}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-master.raftHashicorp",
        "-volume.max=100",
        "-s3",
        "-s3.iam=false",
        "-s3.port.iceberg=0",
        f"-s3.port={port}",
        *(f"{option}={find_free_port()}" for option in [*PORT_OPTIONS, "-s3.port.grpc"]),
    ]
    endpoint_url = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        patch.setenv("AWS_ENDPOINT_URL", endpoint_url)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", secrets.token_hex(16))
        _get_s3_file_system.cache_clear()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: create_bucket(endpoint_url, "shared"), timeout_seconds=60, poll_seconds=0.2)
                yield "s3://shared"
            finally:
                server.kill()
                _get_s3_file_system.cache_clear()


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    """An empty `StorageDirectory` on disk or in S3. A test module imports `s3_bucket` along with this fixture."""
    if request.param == "disk":
        return StorageDirectory.from_address(tmp_path / "storage")
    return StorageDirectory.from_address(request.getfixturevalue("s3_bucket")) / secrets.token_hex(4)
