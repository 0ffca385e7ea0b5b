"""gs:// through the real gcsfs, against servers on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pytest

import dualtrain
from dualtrain.system import transfer
from tests.support import servers
from tests.support.results import largest_difference, read_weights
from tests.support.tiny import tiny_recipe


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Without these variables, gcsfs would ask the metadata address and Google's own servers."""
    variables = {"GCSFS_NO_TELEMETRY": "1", "NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    for name, value in (variables | {"HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("gcsfs")

    def point_at(port):
        for protocol in ("gs", "gcs"):
            settings = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}
            monkeypatch.setitem(fsspec.config.conf, protocol, settings)

    return point_at


@pytest.mark.slow
def test_a_folder_that_the_console_made_is_packed_into_trained_from_and_resumed(
    point_at, tiny_shards, recipe, tmp_path
):
    with servers.gcs_server(tmp_path) as port:
        point_at(port)
        for folder in ("shards", "run"):
            fsspec.filesystem("gs").pipe_file(f"bucket/{folder}/", b"")
        dualtrain.pack(tiny_shards.parent / "labels.csv", "gs://bucket/shards")
        remote = tiny_recipe("gs://bucket/shards", "gs://bucket/run")
        dualtrain.train(remote, {"run.stop_at_step": 3, "hardware.cache_dir": str(tmp_path / "first machine")})
        resumed = dualtrain.train(remote, {"hardware.cache_dir": str(tmp_path / "second machine")})
        assert largest_difference(read_weights(resumed.dir), read_weights(dualtrain.train(recipe).dir)) == 0
        assert dualtrain.predict("gs://bucket/run", "gs://bucket/shards", tmp_path / "out.csv").samples == 80


def test_a_403_is_an_answer_and_is_not_tried_again(point_at):
    requests = []

    class Denying(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Denying) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(server.server_port)
        with pytest.raises(PermissionError, match="Access denied"):
            transfer.read_file("gs://bucket/a")
        server.shutdown()
    assert requests and len(requests) == len(set(requests))
