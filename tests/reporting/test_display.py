import pytest

from dualtrain.reporting import display
from dualtrain.reporting.display import Board, Display
from dualtrain.system.cgroups import LANES


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_the_display_shows_speed_time_left_and_memory(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    own = Display(total_steps=1000, visible=True)
    with own.shown():
        own.update(100, ["loss 0.500", "64.0 img/s", "7m30s left"], 4_700_000_000)
    assert "step 100/1000, loss 0.500, 64.0 img/s, 7m30s left, 4.70 GB" in capsys.readouterr().err


@pytest.mark.parametrize(("visible", "lines"), [(True, 3), (False, 0)])
def test_a_log_file_gets_an_occasional_line_from_one_replica(visible, lines, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    own = Display(1000, visible)
    for step in range(100):
        own.update(step, ["loss 0.500"])
    assert capsys.readouterr().err.count("\n") == lines


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_one_board_shows_the_runs_of_all_lanes(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(display, "_LINE_SECONDS", 0)
    with monkeypatch.context() as lane:
        lane.setenv(LANES, "2")
        for step in (3, 7):
            Display(10, visible=True).update(step, ["loss 0.500"])
    lines, board = capsys.readouterr().err.splitlines(), Board(4)
    with board.showing("fold-0") as first, board.showing("fold-1") as second, board.shown():
        board.count_finished()
        first(lines[0])
        second("Epoch 1")
        second(lines[1])
    said = capsys.readouterr().err
    for text in ("1 of 4 runs finished", "fold-0: step 3/10, loss 0.500", "fold-1: step 7/10", "fold-1: Epoch 1"):
        assert text in said
