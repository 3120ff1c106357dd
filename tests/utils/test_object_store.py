"""File operations on a `StorageDirectory`, on disk and in S3."""

from object_store import s3_bucket, storage  # noqa: F401

from graphsage_dist.utils.object_store import StorageDirectory

# ruff: noqa: F811


def test_upload_file_replaces_an_existing_file(storage, tmp_path):
    for content in (b"first version", b"second"):
        (tmp_path / "local.bin").write_bytes(content)
        storage.upload_file(tmp_path / "local.bin", "runs/a/embeddings.parquet")
    storage.copy_to(StorageDirectory.from_address(tmp_path / "copy"))
    assert storage.list_files() == ["runs/a/embeddings.parquet"]
    assert (tmp_path / "copy/runs/a/embeddings.parquet").read_bytes() == b"second"


def test_remove_file_deletes_one_file_and_ignores_a_missing_one(storage):
    storage.write_json("first.json", {})
    storage.write_json("second.json", {"value": 2})
    storage.remove_file("first.json")
    storage.remove_file("first.json")
    assert storage.list_files() == ["second.json"]
    assert storage.read_json("second.json") == {"value": 2}
    storage.remove()
    assert storage.list_files() == []
