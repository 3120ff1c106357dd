"""The download of the Neo4j server's jars."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from graphsage_dist.database.server import jars
from graphsage_dist.errors import Failure


def test_failed_jar_download_leaves_no_file_and_hides_the_password(tmp_path, monkeypatch):
    (tmp_path / "a.jar").write_text("changed")
    (tmp_path / "output").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        monkeypatch.setenv(jars.MIRROR_VARIABLE, f"http://me:secret@127.0.0.1:{mirror.server_port}")
        for path, message in (("a.jar", "pinned checksum"), ("b.jar", "HTTP 404")):
            with pytest.raises(Failure, match=message) as error_info:
                jars._download_jars([["0" * 64, path]], tmp_path / "output")
            assert "secret" not in str(error_info.value)
        mirror.shutdown()
    assert not list((tmp_path / "output").iterdir())
