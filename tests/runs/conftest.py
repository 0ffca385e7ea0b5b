from tests.support.stage import fork_server, stage  # noqa: F401
