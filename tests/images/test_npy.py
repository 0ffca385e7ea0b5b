import ast
import io
from itertools import count

import numpy as np

from dualtrain.images.bands import unpack_bands
from dualtrain.images.npy import load_array


def test_an_array_is_read_although_pythons_parser_fails_now_and_then(monkeypatch):
    calls, literal_eval = count(), ast.literal_eval

    def unsteady(text):
        if next(calls) % 3 < 2:
            raise SystemError("AST constructor recursion depth mismatch")
        return literal_eval(text)

    np.save(file := io.BytesIO(), values := np.arange(24, dtype=np.uint16).reshape(2, 3, 4))
    monkeypatch.setattr(ast, "literal_eval", unsteady)
    assert np.array_equal(unpack_bands(file.getvalue()), values)
    assert np.array_equal(load_array(io.BytesIO(file.getvalue())), values)
    assert next(calls) == 6
