"""The example notebook, in a real Jupyter kernel."""

import os
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.forks import SEARCH_PATH
from tests.support.layouts import ROOT
from tests.support.results import read_summary, read_table

pytestmark = pytest.mark.slow

SMALL = """
MODEL = {"name": "resnet18", "pretrained": False, "args": {"layers": [1, 1, 0, 0], "channels": [8] * 4}}
SIZE, HARDWARE = 32, %r
"""
# As the notebook's stop button does, once the run is under way.
INTERRUPTED = """
import os, signal, threading, time

def press_stop():
    while not Path("endless/metrics.jsonl").exists() or not Path("endless/metrics.jsonl").read_text():
        time.sleep(0.1)
    os.killpg(0, signal.SIGINT)

threading.Thread(target=press_stop, daemon=True).start()
try:
    for folder in ("endless", "next"):
        dualtrain.train(recipe, {"run.dir": folder, "train.epochs": 100000, "run.report": False})
except KeyboardInterrupt as interrupt:
    print(interrupt, "torch_xla" in __import__("sys").modules)
"""


@pytest.mark.parametrize(
    ("hardware", "where"),
    [({"replicas": 2}, "2 x cpu"), pytest.param({"backend": "xla"}, "2 x xla", marks=pytest.mark.xla)],
    ids=["ranks", "xla"],
)
def test_it_trains_on_replicas_shows_progress_and_a_loop_of_runs_stops_on_an_interrupt(
    tmp_path, monkeypatch, hardware, where
):
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    monkeypatch.setenv("PYTHONPATH", SEARCH_PATH)
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    notebook.cells[1].source += SMALL % hardware
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    shown = ["".join(output.get("text", "") for output in cell.get("outputs", [])) for cell in notebook.cells]
    assert where in shown[6] and "step 1/24" in shown[6] and "Epoch 3: validation" in shown[6]
    assert "Run the cell again to go on. False" in shown[-1] and not (tmp_path / "next").exists()
    assert read_summary(tmp_path / "endless")["stop_reason"] == "signal"
    assert any((tmp_path / "endless/checkpoints").iterdir())
    result = notebook.cells[6].outputs[-1]["data"]["text/html"]
    assert "<th>accuracy</th>" in result and "Validation accuracy</figcaption>" in result
    assert read_summary(tmp_path / "run")["metrics"]["accuracy"] > 0.9
    assert len(read_table(tmp_path / "predictions.csv")) == 160
