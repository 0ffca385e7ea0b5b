import os
import signal

from dualtrain.backends.processes.signals import stop_requests


def test_under_nohup_a_closed_terminal_is_no_request_to_stop():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_requests(quiet=True) as stop:
            os.kill(os.getpid(), signal.SIGHUP)
            assert not stop.is_set()
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_request_between_two_runs_reaches_the_second():
    with stop_requests(quiet=True):
        os.kill(os.getpid(), signal.SIGUSR1)
        with stop_requests() as stop:
            assert stop.is_set()
    with stop_requests() as stop:
        assert not stop.is_set()
