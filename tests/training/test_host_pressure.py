import pytest

import dualtrain
from dualtrain.loading.loader import Loader
from tests.support.results import read_summary
from tests.support.resumption import assert_identical, assert_resumable

BUDGET_BYTES = 2 * 10**9
SHEDDING = "loading less far ahead"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", "ranks", pytest.param("xla", marks=pytest.mark.xla)])
def test_as_ram_fills_a_run_sheds_its_prefetch_and_then_saves_and_stops(stage, capsys, layout):
    stage.start(layout, {"hardware.host_memory": f"{BUDGET_BYTES}B"}, pause=0.05)
    stage.wait_for_training()
    assert SHEDDING not in stage.output
    (stage.folder / "ballast").write_text(str(BUDGET_BYTES * 88 // 100))
    stage.wait_for(lambda: SHEDDING in stage.output)
    step = stage.logged_step()
    stage.wait_for(lambda: stage.logged_step() > step + 8)
    (stage.folder / "ballast").write_text(str(BUDGET_BYTES * 98 // 100))
    assert set(stage.wait_for_end()) == {0}, stage.output
    summary = read_summary(stage.run)
    assert (summary["status"], summary["stop_reason"]) == ("stopped", "host_memory")
    assert summary["peak_host_bytes"] >= 0.95 * BUDGET_BYTES
    assert "hardware.host_memory" in stage.output
    assert_resumable(stage, capsys)


def test_shedding_ends_the_loading_ahead_and_changes_no_result(recipe, tmp_path, monkeypatch):
    batches, ahead = Loader.batches, []

    def counted_batches(loader, requests):
        taken = []
        for handed, batch in enumerate(batches(loader, (taken.append(each) or each for each in requests)), 1):
            ahead.append(len(taken) - handed)
            yield batch

    monkeypatch.setattr(Loader, "batches", counted_batches)
    roomy = dualtrain.train(recipe, {"run.dir": tmp_path / "roomy"}).dir
    assert max(ahead) >= 2
    ahead.clear()
    monkeypatch.setattr("dualtrain.system.host_watch.machine_pressure", lambda: 0.9)
    assert_identical(dualtrain.train(recipe).dir, roomy)
    assert set(ahead) == {0}


def test_a_budget_that_is_already_spent_is_refused_before_step_1(recipe, tmp_path):
    with pytest.raises(dualtrain.UserError, match=r"hardware\.host_memory"):
        dualtrain.train(recipe, ["hardware.host_memory=100MB"])
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
