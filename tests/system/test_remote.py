import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import fsspec
import pytest

import dualtrain
from dualtrain.data.shards import ShardSet
from dualtrain.recipe.schema import Hardware
from dualtrain.runs.mirror import Mirror
from dualtrain.system import retries, signed, transfer
from tests.support import servers
from tests.support.layouts import free_port
from tests.support.results import read_log, read_table
from tests.support.resumption import assert_identical
from tests.support.tiny import tiny_recipe


@pytest.fixture(autouse=True)
def _own_home_and_short_pauses(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(retries, "PAUSES", (0.01,) * 8)


@pytest.fixture(scope="module")
def local_run(tiny_shards, tmp_path_factory):
    return dualtrain.train(tiny_recipe(tiny_shards, tmp_path_factory.mktemp("local") / "run")).dir


@pytest.fixture(scope="module")
def http(tiny_shards):
    with servers.http_server(tiny_shards.parent) as port:
        yield port


@pytest.fixture(scope="module")
def s3(tiny_shards, tmp_path_factory):
    if not servers.MINIO.exists():
        pytest.skip("needs MinIO: install micromamba, then run `make .venv-s3/bin/minio`")
    with servers.s3_server(tmp_path_factory.mktemp("minio")) as port:
        filesystem = fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{port}")
        filesystem.mkdir("bucket")
        filesystem.put(str(tiny_shards), "bucket/shards", recursive=True)
        yield port


@pytest.fixture
def through(request, tmp_path, monkeypatch):
    """Gives the root address of a server behind a proxy, which logs to tmp_path / "requests"."""

    @contextmanager
    def opened(kind, **faults):
        with servers.proxy(request.getfixturevalue(kind), tmp_path / "requests", **faults) as port:
            monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{port}"})
            yield "s3://bucket" if kind == "s3" else f"http://127.0.0.1:{port}"

    return opened


def fates(tmp_path):
    return (tmp_path / "requests").read_text().split()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "http"])
def test_failed_and_cut_requests_leave_the_weights_as_the_local_runs(through, recipe, local_run, tmp_path, kind):
    with through(kind, faults=0.05) as root:
        assert_identical(dualtrain.train(recipe, {"data.path": f"{root}/shards"}).dir, local_run)
    assert {"failed", "cut"} <= set(fates(tmp_path))


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_other_peoples_tars_and_a_table_are_read_at_an_address(through, recipe, local_run, kind):
    with through(kind, faults=0.05) as root:
        overrides = {"data.path": [{"path": f"{root}/shards/shard-*.tar", "id_feature": "id"}]}
        overrides |= {"data.table": f"{root}/labels.csv"} if kind == "http" else {}
        assert_identical(dualtrain.train(recipe, overrides).dir, local_run)


@pytest.fixture
def client_reads(monkeypatch):
    """The ranges that the S3 client has been asked for."""
    kind, ranges = fsspec.get_filesystem_class("s3"), []
    cat_file = kind._cat_file

    async def counted(self, path, *arguments, **options):
        ranges.extend([options["start"]] if "start" in options else [])
        return await cat_file(self, path, *arguments, **options)

    monkeypatch.setattr(kind, "_cat_file", counted)
    kind.clear_instance_cache()  # An instance holds on to its methods.
    yield ranges
    kind.clear_instance_cache()


@pytest.mark.slow
def test_s3_is_read_through_a_signed_url_that_is_renewed(through, client_reads, tiny_shards, monkeypatch):
    monkeypatch.setattr(signed, "RENEW_SECONDS", 1)
    with through("s3") as root:
        shards, local = ShardSet(f"{root}/shards"), ShardSet(tiny_shards)
        assert shards.read(0) == local.read(0)
        time.sleep(4)  # The first URL has run out.
        assert shards.read(1) == local.read(1)
    assert not client_reads


def test_where_signed_urls_are_denied_the_client_reads(through, client_reads, tiny_shards, tmp_path, monkeypatch):
    sign = signed.signed_url
    monkeypatch.setattr(signed, "signed_url", lambda *arguments, **options: sign(*arguments, **options) + "0")
    with through("s3") as root:
        shards, before = ShardSet(f"{root}/shards"), len(fates(tmp_path))
        assert [shards.read(index) for index in range(20)] == [ShardSet(tiny_shards).read(index) for index in range(20)]
    assert len(client_reads) == 20
    assert len(fates(tmp_path)) - before == 20 + signed.MOST_MISSES


def test_the_users_http_headers_are_not_sent_to_a_bucket(through, client_reads, tiny_shards, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "for-another-host"}})
    with through("s3") as root:
        assert ShardSet(f"{root}/shards").read(0) == ShardSet(tiny_shards).read(0)
    assert len(client_reads) == 1


@pytest.mark.slow
def test_a_run_resumes_from_a_bucket_on_a_new_machine(through, recipe, local_run, tiny_shards, tmp_path):
    with through("s3", faults=0.05) as root:
        overrides = {"data.path": f"{root}/shards", "run.dir": f"{root}/resumed", "run.keep_checkpoints": 1}
        for step in (3, 6):
            assert dualtrain.train(recipe, overrides | {"run.stop_at_step": step}).step == step
            shutil.rmtree(tmp_path / "home")
        carried = dualtrain.train(recipe, {"run.resume_from": f"{root}/resumed"})
        finished = dualtrain.train(recipe, overrides)
        for run in (carried, finished):
            assert_identical(run.dir, local_run)
        assert transfer.read_file(f"{root}/resumed/metrics.jsonl") == (local_run / "metrics.jsonl").read_bytes()
        assert len(transfer.list_folder(f"{root}/resumed/checkpoints")) <= 2
        remote = dualtrain.predict(f"{root}/resumed", f"{root}/shards", tmp_path / "remote.csv")
        with pytest.raises(dualtrain.UserError, match=r"s3://bucket/resumed holds another run: train\.lr"):
            dualtrain.train(recipe, overrides | {"train.lr": 0.5})
    assert read_table(remote.path) == read_table(dualtrain.predict(local_run, tiny_shards, tmp_path / "local.csv").path)


def test_the_local_copy_does_not_outlive_the_buckets_folder(through, recipe):
    with through("s3") as root:
        dualtrain.train(recipe, {"run.dir": f"{root}/emptied", "run.stop_at_step": 5})
        fsspec.filesystem("s3").rm("bucket/emptied", recursive=True)
        again = dualtrain.train(recipe, {"run.dir": f"{root}/emptied", "run.stop_at_step": 2, "train.lr": 0.5})
    assert [row["step"] for row in read_log(again.dir)] == [1, 2]


def test_of_two_runs_on_one_buckets_folder_the_older_ends(through, tmp_path):
    with through("s3") as root:
        older, newer = (Mirror(f"{root}/shared", str(tmp_path / name), "runs") for name in "ab")
        older.take_over()
        newer.take_over()
        older.folder.card_file.write_text("{}")
        with pytest.raises(dualtrain.RunError, match="taken over"):
            older.send()
        assert transfer.describe(f"{root}/shared/run.json") is None


def test_pack_uploads_the_same_bytes_and_keeps_an_earlier_packing(through, tiny_shards):
    with through("s3") as root:
        result = dualtrain.pack(tiny_shards.parent / "labels.csv", f"{root}/uploaded")
        stored = {name: transfer.read_file(f"{result.address}/{name}") for name in transfer.list_folder(result.address)}
        assert stored == {path.name: path.read_bytes() for path in tiny_shards.iterdir()}
        with pytest.raises(dualtrain.UserError, match="already holds a packing"):
            dualtrain.pack(tiny_shards.parent / "labels.csv", result.address)


def test_the_cache_spares_the_server_and_keeps_to_its_size(through, tiny_shards, tmp_path):
    expected = [ShardSet(tiny_shards).read(index) for index in range(80)]
    with through("http") as root:
        hardware = Hardware(cache="200KiB", cache_dir=str(tmp_path / "cache"))
        shards, requests = ShardSet(f"{root}/shards", hardware), []
        for epoch in range(3):
            before = len(fates(tmp_path))
            assert [shards.read(index) for index in range(80)] == expected
            requests.append(len(fates(tmp_path)) - before)
            if epoch == 1:
                next((tmp_path / "cache").rglob("7")).write_bytes(b"damaged")
    assert requests == [80, 30, 31]  # Each image takes a block of 4 KiB.
    assert len([path for path in (tmp_path / "cache").rglob("[0-9]*") if path.is_file()]) == 50


@pytest.mark.parametrize(
    ("kind", "key", "place", "message"),
    [
        ("s3", "data.path", "/absent", "absent does not exist"),
        ("s3", "data.path", "-absent/shards", "does not exist"),
        ("s3", "run.dir", "-absent/run", "Can't write to s3://bucket-absent/run"),
        ("http", "data.path", "/absent", "absent does not exist"),
        ("http", "run.dir", "/run", "can only be read"),
    ],
)
def test_a_wrong_address_is_refused_before_step_1(through, recipe, kind, key, place, message):
    with through(kind) as root, pytest.raises(dualtrain.UserError, match=message):
        dualtrain.train(recipe, {key: root + place})


def test_wrong_credentials_and_a_server_that_is_down_are_named(through, recipe, monkeypatch):
    with pytest.raises(dualtrain.UserError, match=r"Can't read http://127\.0\.0\.1.*tried"):
        dualtrain.train(recipe, {"data.path": f"http://127.0.0.1:{free_port()}/shards"})
    with through("s3") as root:
        monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "wrong")
        monkeypatch.setitem(fsspec.config.conf["s3"], "key", "dummy-user")
        with pytest.raises(dualtrain.UserError, match="credentials"):
            dualtrain.train(recipe, {"data.path": f"{root}/shards"})


def test_a_server_that_ignores_ranges_is_named(recipe, tiny_shards):
    port = free_port()
    command = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", tiny_shards, port]
    with servers.serving(command, port, stderr=subprocess.DEVNULL), pytest.raises(dualtrain.RunError, match="Range"):
        dualtrain.train(recipe, {"data.path": f"http://127.0.0.1:{port}"})


@pytest.mark.parametrize("address", ["pipe:touch {}", "simplecache::file://{}", "reference://{}"])
@pytest.mark.parametrize("key", ["data.path", "data.table", "run.dir", "run.resume_from"])
def test_an_address_never_runs_a_command(recipe, tmp_path, key, address):
    with pytest.raises(dualtrain.UserError, match="runs no commands"):
        dualtrain.train(recipe, {key: address.format(tmp_path / "made")})
    assert not (tmp_path / "made").exists()
