"""`python -m tests.support.entry ...` is `dualtrain ...` with the tiny network registered."""

import tests.support.network  # noqa: F401
from dualtrain.cli.main import main

if __name__ == "__main__":
    main()
