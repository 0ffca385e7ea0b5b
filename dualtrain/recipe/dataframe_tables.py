"""A frame as `data.table`. A recipe is stored and sent to replicas, so the frame becomes a file that it names."""

import hashlib
import os
from pathlib import Path

from dualtrain.dataframes import Frame, as_arrow
from dualtrain.errors import UserError


def saved_frame(frame: Frame, cache_dir: str) -> str:
    """Named by its content, so the same frame gives the same recipe."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(as_arrow(frame), stream := pa.BufferOutputStream())
    data = stream.getvalue().to_pybytes()
    path = Path(cache_dir).expanduser().absolute() / "tables" / f"frame-{hashlib.sha256(data).hexdigest()[:16]}.parquet"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Can't keep the frame in {path.parent}: {error.strerror}. Set hardware.cache_dir.") from None
    return str(path)
