"""An OUT at an fsspec address: packed in a local folder, then uploaded with the manifest last."""

import hashlib
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dualtrain.data.shards import MANIFEST, UNFINISHED_MANIFEST
from dualtrain.errors import RunError, UserError
from dualtrain.packing.destination import check_names, is_written_by_pack
from dualtrain.recipe.schema import Hardware
from dualtrain.system.addresses import checked
from dualtrain.system.clients import client
from dualtrain.system.transfer import upload


class Bucket:
    def __init__(self, address: str) -> None:
        self.address = checked(address)
        cache = Path(Hardware().cache_dir).expanduser()
        self.staging = cache / "packing" / hashlib.sha256(self.address.encode()).hexdigest()[:16]
        """The same for the same address, so that a pack resumes."""
        with self._failing_as(UserError):
            self._filesystem, self._root = client(self.address, writing=True)
            self._check_free()

    def reserve(self) -> None:
        """Mark the address as an unfinished pack's, which also shows at once whether it can be written."""
        with self._failing_as(UserError):
            self._send(self.staging / UNFINISHED_MANIFEST, UNFINISHED_MANIFEST)

    def publish(self) -> None:
        """Upload the staged files. The unfinished manifest among them must be whole."""
        staged = sorted(filter(is_written_by_pack, os.listdir(self.staging)))
        with self._failing_as(RunError):
            for name in set(filter(is_written_by_pack, self._check_free())) - set(staged):
                self._filesystem.rm_file(f"{self._root}/{name}")
            for name in staged:
                self._send(self.staging / name, name)
            self._send(self.staging / UNFINISHED_MANIFEST, MANIFEST)
            self._filesystem.rm_file(f"{self._root}/{UNFINISHED_MANIFEST}")

    def _send(self, path: Path, name: str) -> None:
        upload(path, f"{self.address}/{name}")

    def _check_free(self) -> list[str]:
        self._filesystem.invalidate_cache()
        try:
            found = self._filesystem.ls(self._root, detail=True)
        except FileNotFoundError:
            found = []
        # Some consoles make a folder by storing an empty object whose name ends in a slash.
        # S3's client lists it under that name, and Google's as the folder itself.
        paths = [each["name"].rstrip("/") + "/" if each["type"] == "directory" else each["name"] for each in found]
        names = sorted(posixpath.basename(path.rstrip("/")) for path in paths if path != f"{self._root}/")
        check_names(self.address, names, packed=MANIFEST in names)
        return names

    @contextmanager
    def _failing_as(self, kind: type[UserError | RunError]) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each store's client has exception types of its own.
            kept = f" The shards wait in {self.staging}." if kind is RunError else ""
            raise kind(
                f"Can't write to {self.address}: {str(error).rstrip('.') or type(error).__name__}. "
                f"Check the address and the credentials, and run the same command again.{kept}"
            ) from error
