import json

from dualtrain.runs.metrics_log import MetricsLog


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_values_that_json_lacks_are_null(tmp_path):
    MetricsLog(tmp_path / "log").append({"step": 1, "loss": float("nan"), "grad_norm": float("inf")})
    assert rows(tmp_path / "log") == [{"step": 1, "loss": None, "grad_norm": None}]


def test_rewinding_drops_later_and_torn_rows(tmp_path):
    log = MetricsLog(tmp_path / "log")
    written = [{"step": step, "kind": kind} for step in (2, 4, 6) for kind in ("train", "validation")]
    for row in written:
        log.append(row)
    with (tmp_path / "log").open("a") as file:
        file.write('{"step": 8, "ki')
    log.rewind(step=4, validated_step=2)
    assert rows(tmp_path / "log") == written[:3]
