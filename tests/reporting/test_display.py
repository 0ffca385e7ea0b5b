import pytest

from dualtrain.reporting.display import Display


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_the_display_shows_speed_time_left_and_memory(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    display = Display(total_steps=1000, visible=True)
    with display.shown():
        display.update(100, ["loss 0.500", "64.0 img/s", "7m30s left"], 4_700_000_000)
    assert "step 100/1000, loss 0.500, 64.0 img/s, 7m30s left, 4.70 GB" in capsys.readouterr().err


@pytest.mark.parametrize(("visible", "lines"), [(True, 3), (False, 0)])
def test_a_log_file_gets_an_occasional_line_from_one_replica(visible, lines, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    display = Display(1000, visible)
    for step in range(100):
        display.update(step, ["loss 0.500"])
    assert capsys.readouterr().err.count("\n") == lines
