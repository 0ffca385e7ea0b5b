"""A run folder in a bucket. The run works in a local copy, and each checkpoint is uploaded once it is whole."""

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from dualtrain.errors import RunError, UserError
from dualtrain.runs.folder import RunFolder, list_checkpoints
from dualtrain.system import transfer
from dualtrain.system.addresses import checked, is_remote, join
from dualtrain.system.atomic import exclusively
from dualtrain.system.cache import cache_folder
from dualtrain.system.outputs import KEPT, RECORD
from dualtrain.system.retries import reason
from dualtrain.system.slurm import ArrayTask

WRITTEN, READ = "runs", "models"
"""Below `hardware.cache_dir`: the copies that runs work in, and those that `predict` reads."""
_OWNER = ".owner"


class Mirror:
    """The bucket is the truth: nothing that an earlier command left in the copy is used."""

    def __init__(self, address: str, cache_dir: str, purpose: str) -> None:
        self.address = checked(address)
        name = f"{purpose}/{hashlib.sha256(self.address.encode()).hexdigest()[:16]}"
        self.folder = RunFolder(cache_folder(cache_dir, name), self.address)
        self._token = secrets.token_hex(16).encode()
        self._sent: dict[Path, tuple[int, int]] = {}

    def fetch(self, *paths: Path) -> None:
        """Make these files of the copy equal the bucket's."""
        with self._failing_as(UserError, "read"):
            addresses = list(map(self._address_of, paths))
            for path, address, entry in zip(paths, addresses, transfer.describe_all(addresses), strict=True):
                if entry is None:
                    path.unlink(missing_ok=True)
                else:
                    transfer.download(address, entry.bytes, path)
                    self._sent[path] = _stamp(path)

    def fetch_all(self) -> None:
        folder = self.folder
        shutil.rmtree(folder.checkpoints, ignore_errors=True)
        for path in folder.path.glob(f"*{KEPT}*"):
            path.unlink()
        with self._failing_as(UserError, "read"):
            listed = transfer.list_folder(self._address_of(folder.checkpoints))
            kept = [folder.path / name for name in transfer.list_folder(self.address) if KEPT in name]
        checkpoints = [folder.checkpoints / name for name in listed if name.endswith(".safetensors")]
        self.fetch(folder.card_file, folder.recipe_file, folder.record_file, *folder.results, *kept, *checkpoints)
        folder.adopt()

    def take_over(self) -> None:
        """A bucket has no locks, and a preempted run can't release one. So the newest run wins, and the other ends."""
        with self._failing_as(UserError, "write to"):
            transfer.write_file(join(self.address, _OWNER), self._token)

    def send(self) -> None:
        """Upload what has changed. A cut at any point leaves a folder that resumes."""
        folder = self.folder
        logs = [path for path in folder.results if path != folder.summary_file]
        checkpoints = list_checkpoints(folder.checkpoints).values()
        with self._failing_as(RunError, "write to"):
            if transfer.read_file(join(self.address, _OWNER)) != self._token:
                raise RunError(f"Another run has taken over {self.address}, so this one ends without saving.")
            # Logs before the checkpoint that they lead up to, and the summary after all that it vouches for.
            first = *folder.path.rglob(f"*{KEPT}*"), folder.record_file, folder.card_file, folder.recipe_file
            for path in (*first, *logs, *checkpoints, folder.summary_file):
                if path.exists() and self._sent.get(path) != (stamp := _stamp(path)):
                    self._upload(path)
                    self._sent[path] = stamp
            for path in [path for path in self._sent if not path.exists()]:
                transfer.remove(self._address_of(path))
                del self._sent[path]

    def _upload(self, path: Path) -> None:
        if path in (self.folder.metrics_file, self.folder.trackers_file):  # They grow meanwhile.
            transfer.write_file(self._address_of(path), path.read_bytes())
        else:
            transfer.upload(path, self._address_of(path))

    def _address_of(self, path: Path) -> str:
        return join(self.address, path.relative_to(self.folder.path).as_posix())

    @contextmanager
    def _failing_as(self, kind: type[UserError | RunError], verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise kind(
                f"Can't {verb} {self.address}: {reason(error)}. Check the address and the credentials, and run the "
                "same command again."
            ) from error


def in_turn(address: str) -> AbstractContextManager[None]:
    """For the tasks of a job array, which all write into the folder that holds their runs. A bucket has no locks."""
    return nullcontext() if is_remote(address) or ArrayTask.here().count == 1 else exclusively(Path(checked(address)))


def put(address: str, name: str, write: Callable[[Path], None]) -> None:
    """Write one file into a folder that holds runs, here or in a bucket."""
    try:
        if is_remote(address):
            with tempfile.TemporaryDirectory() as scratch:
                # With the record and the file that is there, so that a user's edit is kept as on a disk.
                present = [each for each in transfer.list_folder(address) if each in (RECORD, name) or KEPT in each]
                for each in present:
                    Path(scratch, each).write_bytes(transfer.read_file(join(address, each)))
                write(Path(scratch) / name)
                for each in [*set(os.listdir(scratch)) - {*present, RECORD, name}, RECORD, name]:
                    transfer.upload(Path(scratch, each), join(address, each))
        else:
            Path(checked(address)).mkdir(parents=True, exist_ok=True)
            RunFolder(address).adopt()
            write(Path(checked(address)) / name)
    except OSError as error:
        raise UserError(f"Can't write to run.dir {address}: {reason(error)}. Mend that, or choose another.") from error


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
