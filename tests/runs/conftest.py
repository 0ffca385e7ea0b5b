from tests.support.stage import stage  # noqa: F401
