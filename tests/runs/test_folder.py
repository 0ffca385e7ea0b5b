import shutil

import pytest

import dualtrain
from tests.support.results import read_log, read_summary
from tests.support.resumption import assert_identical
from tests.support.stage import checkpoint_steps
from tests.support.tiny import pack_tiny, tiny_pixels, tiny_recipe


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def earlier(tiny_shards, tmp_path_factory):
    """Read-only folders of the tiny recipe: `finished`, and `stopped` with checkpoints 4 (the best), 5 and 6."""
    folder = tmp_path_factory.mktemp("earlier")
    dualtrain.train(tiny_recipe(tiny_shards, folder / "finished"))
    for step in (5, 6):
        dualtrain.train(tiny_recipe(tiny_shards, folder / "stopped"), {"run.stop_at_step": step})
    paths = list(folder.rglob("*"))
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = contents(folder)
    yield folder
    assert contents(folder) == before  # Permissions don't bind the superuser.
    for path in paths:
        path.chmod(0o755)


def writable_copy(source, destination):
    shutil.copytree(source, destination)
    for path in (destination, *destination.rglob("*")):
        path.chmod(0o755)
    return destination


@pytest.fixture
def run(earlier, tmp_path):
    return writable_copy(earlier / "stopped", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("train.lr=0.2", "train.lr was 0.1 and is now 0.2"),
        ("train.epochs=1", "train.epochs was 2 and is now 1"),
        ("train.epochs=3", "began with 2 epochs and can't be given more"),
        ("train.norm_batch=auto", "train.norm_batch was 4 and is now 16"),
        ("run.seed=1", "run.seed was 0 and is now 1"),
        ("augment.flip=both", "augment.flip was none and is now both"),
        ("model.args.drop_rate=0.1", "model.args was {} and is now {'drop_rate': 0.1}"),
        ("data.validation=null", "data.validation was"),
    ],
)
def test_a_changed_recipe_is_refused_with_the_difference(recipe, run, override, difference):
    before = contents(run)
    with pytest.raises(dualtrain.UserError) as refusal:
        dualtrain.train(recipe, [override])
    assert difference in str(refusal.value)
    assert contents(run) == before


def test_an_edit_of_the_folders_own_recipe_is_refused(run):
    path = run / "recipe.yaml"
    path.write_text(path.read_text().replace("lr: 0.1", "lr: 0.2"))
    with pytest.raises(dualtrain.UserError, match=r"train.lr was 0.1 and is now 0.2"):
        dualtrain.train(path, {"run.dir": run})


@pytest.mark.parametrize("change", [{"training": 65}, {"pixels": lambda index: tiny_pixels(index + 3 * (index == 9))}])
def test_changed_data_is_refused(recipe, run, tmp_path, change):
    with pytest.raises(dualtrain.UserError, match="holds other images or labels"):
        dualtrain.train(recipe, {"data.path": pack_tiny(tmp_path / "other", **change)})


def test_hardware_keys_limits_and_the_datas_place_may_change(recipe, run, tmp_path, capsys):
    hardware = {"micro_batch": 8, "workers": 3, "precision": "bf16", "host_memory": "1TB"}
    limits = {"time_limit": "9h", "log_every": 2, "checkpoint_every": "1s", "keep_checkpoints": 5}
    changes = {f"hardware.{key}": value for key, value in hardware.items()}
    changes |= {f"run.{key}": value for key, value in limits.items()}
    changes |= {"data.path": pack_tiny(tmp_path / "again", shard_size=7), "data.max_unreadable": 0.5}
    assert dualtrain.train(recipe, changes).status == "finished"
    assert "Resuming after step 6." in capsys.readouterr().err


@pytest.mark.slow
def test_a_second_run_on_a_folder_is_refused_and_the_first_goes_on(stage):
    stage.start("single", pause=0.01)
    stage.wait_for_training()
    with pytest.raises(dualtrain.UserError, match="Another run is using"):
        stage.train_here({"run.stop_at_step": 1})
    step = stage.logged_step()
    stage.wait_for(lambda: stage.logged_step() > step)


def test_a_finished_run_says_so_and_does_nothing(recipe, earlier, capsys):
    result = dualtrain.train(recipe, {"run.dir": earlier / "finished"})
    assert result.summary == read_summary(earlier / "finished")
    assert "already finished" in capsys.readouterr().err


def test_a_finished_run_whose_weights_are_gone_writes_them_again(recipe, earlier, tmp_path):
    run = writable_copy(earlier / "finished", tmp_path / "run")
    (run / "model.safetensors").unlink()
    dualtrain.train(recipe)
    assert_identical(run, earlier / "finished")


def test_a_resumed_run_does_not_keep_the_summary_of_its_earlier_part(recipe, run, monkeypatch):
    monkeypatch.setattr("dualtrain.loading.loader.decode_into", lambda *_: 1 / 0)
    with pytest.raises(dualtrain.RunError):
        dualtrain.train(recipe)
    assert not (run / "summary.json").exists()


def test_resume_from_carries_the_checkpoints_and_the_best_one(recipe, earlier, tmp_path, capsys):
    recipe = dualtrain.load_recipe(recipe, {"run.resume_from": earlier / "stopped"})
    run = dualtrain.train(recipe, ["run.stop_at_step=7"]).dir
    assert checkpoint_steps(run) == [4, 6, 7]
    dualtrain.train(recipe)
    said = capsys.readouterr().err
    assert said.count("Resuming after step 6.") == said.count("Resuming after step 7.") == 1
    assert_identical(run, earlier / "finished")


@pytest.mark.parametrize("with_checkpoints", [True, False])
def test_resume_from_a_finished_run_copies_it_and_trains_nothing(recipe, earlier, tmp_path, capsys, with_checkpoints):
    source = writable_copy(earlier / "finished", tmp_path / "input")
    if not with_checkpoints:
        shutil.rmtree(source / "checkpoints")
    result = dualtrain.train(recipe, {"run.resume_from": source})
    assert result.status == "finished" and "Training" not in capsys.readouterr().err
    assert checkpoint_steps(result.dir) == checkpoint_steps(source)
    assert_identical(result.dir, source)


@pytest.mark.parametrize("source", ["stopped", "finished"])
def test_a_copy_that_is_cut_short_at_any_file_is_made_again(recipe, earlier, tmp_path, monkeypatch, source):
    copy, files = shutil.copyfileobj, len(checkpoint_steps(earlier / source)) + (3 if source == "stopped" else 5)
    for whole_files in range(files):
        copies = iter([copy] * whole_files)

        def copy_until_full(*arguments, copies=copies):
            if next(copies, None) is None:
                raise OSError(28, "No space left on device")
            copy(*arguments)

        places = {"run.resume_from": earlier / source, "run.dir": tmp_path / str(whole_files)}
        with monkeypatch.context() as patched, pytest.raises(dualtrain.RunError, match="No space left"):
            patched.setattr(shutil, "copyfileobj", copy_until_full)
            dualtrain.train(recipe, places)
        run = dualtrain.train(recipe, places | {"run.keep_checkpoints": 9}).dir
        assert set(checkpoint_steps(run)) >= set(checkpoint_steps(earlier / source))
        assert_identical(run, earlier / "finished")


def test_resume_from_a_download_that_was_cut_short_uses_the_checkpoint_before(recipe, earlier, tmp_path, capsys):
    source = writable_copy(earlier / "stopped", tmp_path / "input")
    newest = max(source.glob("checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-100])
    assert_identical(dualtrain.train(recipe, {"run.resume_from": source}).dir, earlier / "finished")
    assert "Resuming after step 5." in capsys.readouterr().err


def test_resume_from_never_silently_starts_afresh(recipe, earlier, tmp_path):
    source = writable_copy(earlier / "stopped", tmp_path / "input")
    with pytest.raises(dualtrain.UserError, match=r"run.resume_from: .*run.seed was 0 .*unset run.resume_from"):
        dualtrain.train(recipe, {"run.resume_from": source, "run.seed": 1})
    with pytest.raises(dualtrain.UserError, match="is not a run folder"):
        dualtrain.train(recipe, {"run.resume_from": tmp_path})
    shutil.rmtree(source / "checkpoints")
    with pytest.raises(dualtrain.UserError, match="holds no checkpoint"):
        dualtrain.train(recipe, {"run.resume_from": source})
    assert not (tmp_path / "run").exists()


def test_a_run_goes_on_by_itself_once_resume_from_is_unmounted(recipe, run, tmp_path, capsys):
    assert len(read_log(dualtrain.train(recipe, {"run.resume_from": tmp_path / "unmounted"}).dir)) == 8
    assert "Warning: run.resume_from" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["[]", '{"format": "dualtrain-run"}', '{"format": "dualtrain-run", "version": 1}'])
def test_a_damaged_run_json_is_named(recipe, run, text):
    (run / "run.json").write_text(text)
    with pytest.raises(dualtrain.UserError, match=r"run\.json"):
        dualtrain.train(recipe)
