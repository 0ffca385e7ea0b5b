"""Ranks that start their command again in place, so that their launcher sees the same processes go on.

The others wait in a collective for the rank that ran out of memory, and nothing but a new program gets them out.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

from dualtrain.backends.processes.signals import SUPERVISED
from dualtrain.console import is_the_command

_VARIABLE, _CALL, _PORT, _READY = "DUALTRAIN_RESTART", "dualtrain/call", "dualtrain/port", "dualtrain/ready"
_POLL_SECONDS, _PATIENCE_SECONDS = 0.5, 30


def is_launched() -> bool:
    return "RANK" in os.environ and SUPERVISED not in os.environ


def can_restart() -> bool:
    """A user's script may have done things before `train` that must not be repeated."""
    return is_the_command()


def earlier_shortages() -> dict[int, int]:
    return {int(phase): size for phase, size in _handed_over().get("shortages", {}).items()}


def first_start(started: float) -> float:
    return _handed_over().get("started", started)


def _handed_over() -> dict[str, Any]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))


class Restarts:
    """Each rank watches the ranks' store for a call to start again."""

    def __init__(self, started: float) -> None:
        self._started, self._ended = started, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="dualtrain-restarts", daemon=True)

    def __enter__(self) -> "Restarts":
        if can_restart():
            self._store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        """If a rank has left because of a call, this one's collective fails, and the watcher takes over."""
        self._ended.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def call_for(self, phase: int, tensor_bytes: int) -> NoReturn:
        """The first call counts."""
        self._store.compare_set(_CALL, "", json.dumps(earlier_shortages() | {phase: tensor_bytes}))
        self._watcher.join()
        raise ConnectionError("The ranks' store is gone, so they can't start again.")

    def _watch(self) -> None:
        with suppress(dist.DistError):  # The rank that holds the store has ended.
            while not self._store.check([_CALL]):
                if self._ended.wait(_POLL_SECONDS) and not self._store.check([_CALL]):
                    return
            self._start_again()

    def _start_again(self) -> NoReturn:
        """They meet at a new store, since the old one holds the old groups' keys."""
        store, is_first = self._store, os.environ["RANK"] == "0"
        if is_first:
            with socket.create_server(("", 0)) as probe:
                store.set(_PORT, str(probe.getsockname()[1]))
        handed = {"shortages": json.loads(store.get(_CALL)), "started": self._started}
        variables = {_VARIABLE: json.dumps(handed), "MASTER_PORT": store.get(_PORT).decode()}
        deadline, ready = time.monotonic() + _PATIENCE_SECONDS, store.add(_READY, 1)
        while is_first and ready < int(os.environ["WORLD_SIZE"]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)  # The store may end with this program.
            ready = store.add(_READY, 0)
        sys.stderr.flush()
        os.execve(sys.executable, sys.orig_argv, os.environ | variables | {"TORCHELASTIC_USE_AGENT_STORE": "False"})
