"""A token or a password in an address reaches no file and no message."""

import traceback

import pytest

import dualtrain
from dualtrain.redaction import redacted
from tests.support import servers
from tests.support.tiny import tiny_recipe

TOKEN = "dummy-token-2718"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://host/a?sig=SECRET&download=true", "https://host/a?sig=REDACTED&download=true"),
        ("Can't read https:/host/a.csv?SECRET: denied.", "Can't read https:/host/a.csv?REDACTED: denied."),
        ("url='http://ann:SE@CRET@host:80/a'", "url='http://REDACTED@host:80/a'"),
        ("https://SECRET@host/a", "https://REDACTED@host/a"),
        ("s3://key:SE/CRET@bucket/a", "s3://REDACTED@bucket/a"),
        ("az://box/a?sv=1&sig=SECRET", "az://box/a?sv=REDACTED&sig=REDACTED"),
    ],
)
def test_secrets_are_replaced(text, shown):
    assert redacted(text) == shown == redacted(shown)


@pytest.mark.parametrize(
    "text", ["s3://bucket/train-?.tar", "abfs://box@account/a", "http://host:80/a@2x.png", "hf://sets/a@main", "a?b=c"]
)
def test_other_addresses_stay(text):
    assert redacted(text) == text


@pytest.fixture
def served(tiny_shards):
    with servers.http_server(tiny_shards.parent) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.mark.slow
def test_a_token_reaches_no_file_and_no_message(served, tmp_path, capfd):
    address, table = (f"{served}/{name}?sig={TOKEN}" for name in ("shards", "labels.csv"))
    keys = {"data.table": table, "run.report": True, "hardware.cache_dir": tmp_path / "cache"}
    dualtrain.train(tiny_recipe(address, tmp_path / "run", keys | {"run.stop_at_step": 2}))
    run = dualtrain.train(tiny_recipe(address.replace(TOKEN, f"{TOKEN}-renewed"), tmp_path / "run", keys)).dir
    said = "".join(capfd.readouterr())
    for command, message in (
        (lambda: dualtrain.train(tiny_recipe(address.replace("shards?", "gone?"), tmp_path / "other")), "gone"),
        (lambda: dualtrain.train(tiny_recipe(address, tmp_path / "other", {"data.table": address})), "shards"),
        (lambda: dualtrain.train(tiny_recipe(address, tmp_path / "other", {"train.lr": address * 3})), "train.lr"),
        (lambda: dualtrain.evaluate(run, flips="both", backend="cpu"), "stored without its token"),
    ):
        with pytest.raises(dualtrain.UserError, match=message) as raised:
            command()
        said += "".join(traceback.format_exception(raised.value))
    assert TOKEN not in said
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
