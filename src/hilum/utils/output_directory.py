"""Transactional output directories.

A command and its workers write into a hidden staging directory. The main process then moves the files to their
final paths and records them in the manifest. Earlier results are untouched until the command has succeeded, and a
file that is not in the manifest is never replaced or removed.
"""

import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from hilum.utils.atomic_write import TEMPORARY_SUFFIX, write_bytes
from hilum.utils.errors import Refusal, format_names
from hilum.utils.hashing import compute_hash
from hilum.utils.legacy_outputs import list_legacy_result_files, read_legacy_records
from hilum.utils.logging import logger
from hilum.utils.manifest import FileRecord, append_to_manifest, create_record, read_manifest, write_manifest

_WORK_DIRECTORY = ".hilum.work"
_FINISHED_SUFFIX = " finished"
_REPLACED_STATE = "replaced"
# The other commands write input data.
_RESULT_COMMANDS = ("predict", "evaluate", "train", "compare", "calibrate", "embed", "discover")


class OutputDirectory:
    """One job's access to an output directory. Use `open_output_directory` to lock it and commit to it.

    Attributes:
        path: The directory that the user named.
        staging: Where the job writes its results, under the relative paths that they will have in `path`.
        work_directory: Where the job keeps checkpoints. It survives an interruption and is deleted on success.
        replaces_results: Whether the commit will remove earlier results.
    """

    def __init__(self, path: Path, command: str, job_id: str) -> None:
        self.path = path
        self._command = command
        self._job_id = job_id
        self._job_directory = _get_jobs_directory(path, command) / compute_hash(job_id)[:12]
        self.staging = self._job_directory / "files"
        self.work_directory = self._job_directory / "scratch"
        self.replaces_results = False
        self._records: dict[str, FileRecord] = {}
        self._obsolete_names: set[str] = set()
        self._is_new_job = False
        self._keeps_job_directory = False
        self._overwrite = False

    def locate_file(self, name: str) -> Path:
        """Return the path of this job's version of `name`: the final path once it is there, else the staged path."""
        staged_path = self.staging / name
        final_path = self.path / name
        if staged_path.exists() or name in self._obsolete_names or not final_path.exists():
            return staged_path
        return final_path

    def validate_inputs(self, paths: Iterable[Path]) -> None:
        """Raise `Refusal` if the commit would remove one of the input files in `paths`."""
        basenames = {posixpath.basename(name) for name in self._obsolete_names}
        candidates = {path.resolve() for path in paths if path.name in basenames}
        if not candidates:
            return
        for name in self._obsolete_names:
            if (self.path / name).resolve() in candidates:
                raise Refusal(f"{self.path / name} is an input, and would be replaced. Choose another --out.")

    def list_published_files(self) -> list[str]:
        """Return the relative paths of the files that this job has published, in this call or an earlier one."""
        own_names = (name for name, record in self._records.items() if record.command == self._command)
        return [name for name in own_names if name not in self._obsolete_names]

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove files of `list_published_files` now. One that the user has edited is kept under another name."""
        removed_names = list(names)
        for name in removed_names:
            self._release_path(name)
        if removed_names:
            write_manifest(self.path, self._records)

    def save_progress(self, publish: bool = True) -> None:
        """Keep the work so far even if the job is refused. With `publish`, commit it unless it replaces results."""
        self._keeps_job_directory = True
        if publish and not self.replaces_results:
            self.commit()

    def commit(self, include_hidden: bool = False) -> None:
        """Remove the earlier results, and move the staged files to their final paths.

        Args:
            include_hidden: Whether to move hidden files too. They are a task's resume data, and may still be open.

        Raises:
            Refusal: If a file that hilum did not write is at one of the final paths. Nothing is changed.
        """
        self._keeps_job_directory = True
        names = [name for name in _list_files(self.staging) if include_hidden or not _is_hidden(name)]
        occupied_names = [name for name in names if os.path.lexists(self.path / name)]
        self._validate_ownership([*occupied_names, *self._find_blocking_files(names)])
        if not self._overwrite:
            self._validate_no_other_results(
                name for name in occupied_names if self._records[name].command != self._command
            )
        for name in {posixpath.dirname(name) for name in names} - {""}:
            self._create_directory(name)
        new_records = {name: create_record(self._command, self.staging / name) for name in names}

        if self._is_new_job:
            self._remove_earlier_results(new_records)
        self._obsolete_names = set()
        self._is_new_job = False
        self.replaces_results = False
        for name in occupied_names:
            self._release_path(name)
        # The manifest comes first: after a kill, a record without a file is harmless, unlike a file without a record.
        append_to_manifest(self.path, new_records)
        self._records |= new_records
        for name in names:
            shutil.move(self.staging / name, self.path / name)

    def _begin_job(self, output_names: Collection[str], overwrite: bool, incremental: bool) -> None:
        """Validate the directory's contents, and prepare the work directory."""
        legacy_records = read_legacy_records(self.path)
        self._records = read_manifest(self.path) | legacy_records
        existing_files = [name for name in output_names if _is_file_or_broken_link(self.path / name)]
        directory_names = [name for name in output_names if (self.path / name).is_dir()]
        self._validate_ownership([*existing_files, *directory_names, *self._find_blocking_files(output_names)])

        state = self._read_state(self._command)
        is_same_job = state.removesuffix(_FINISHED_SUFFIX) == self._job_id
        is_finished = state.endswith(_FINISHED_SUFFIX)
        recorded_names = {name for name, record in self._records.items() if record.command == self._command}
        shared_names = [name for name in existing_files if name not in recorded_names]
        if not overwrite:
            edited_names = [name for name in existing_files if not self._records[name].matches_file(self.path / name)]
            self._validate_no_other_results([*shared_names, *edited_names])
            if not is_same_job:
                self._validate_no_other_job(recorded_names)

        self._overwrite = overwrite
        self._is_new_job = not is_same_job or not incremental or (is_finished and overwrite)
        self._obsolete_names = recorded_names.union(shared_names) if self._is_new_job else set(shared_names)
        self.replaces_results = any(os.path.lexists(self.path / name) for name in self._obsolete_names)
        if legacy_records:
            self._migrate_markers({record.command for record in legacy_records.values()})
        if is_finished and not self._is_new_job:
            # Staged files are from an interrupted --overwrite, and must not mix with the finished ones.
            self._remove_job_directory(self._job_directory)
            self._write_state(self._command, self._job_id)
        self._keeps_job_directory = self._job_directory.exists()
        self.staging.mkdir(parents=True, exist_ok=True)
        self.work_directory.mkdir(mode=0o700, exist_ok=True)
        if not self._is_new_job:
            self._restore_resume_data(filter(_is_hidden, recorded_names))

    def _finish_job(self) -> None:
        self.commit(include_hidden=True)
        write_manifest(self.path, dict(sorted(self._records.items())))
        self._write_state(self._command, self._job_id + _FINISHED_SUFFIX)
        self._remove_job_directory(self._job_directory)

    def _abort_job(self) -> None:
        if not self._keeps_job_directory:
            self._remove_job_directory(self._job_directory)

    def _find_blocking_files(self, names: Iterable[str]) -> list[str]:
        """Return the files that are where a parent directory of one of `names` has to be."""
        parents = {posixpath.dirname(name) for name in names} - {""}
        return [name for name in parents if _is_file_or_broken_link(self.path / name)]

    def _validate_ownership(self, names: Iterable[str]) -> None:
        unrecorded_names = sorted(name for name in names if name not in self._records)
        if unrecorded_names:
            raise Refusal(
                f"{self.path} holds files that hilum did not write ({format_names(unrecorded_names)}), and this "
                "command writes files of the same names. --overwrite replaces only files that hilum wrote. "
                "Move them, or choose another --out."
            )

    def _validate_no_other_results(self, names: Iterable[str]) -> None:
        top_level_names = sorted({name.partition("/")[0] for name in names})
        if top_level_names:
            raise Refusal(
                f"{self.path} holds other work ({format_names(top_level_names)}), made from other inputs or options, "
                "or edited since. Choose another --out, or add --overwrite."
            )

    def _validate_no_other_job(self, recorded_names: Iterable[str]) -> None:
        """Refuse if another job of this command left published or staged files."""
        self._validate_no_other_results(name for name in recorded_names if os.path.lexists(self.path / name))
        for job_directory in self._list_other_job_directories():
            if any(_list_files(job_directory)):
                self._validate_no_other_results([f"an unfinished {self._command}"])

    def _migrate_markers(self, commands: Iterable[str]) -> None:
        write_manifest(self.path, self._records)
        for command in commands:
            self._write_state(command, self._read_state(command))

    def _restore_resume_data(self, names: Iterable[str]) -> None:
        for name in names:
            if self._records[name].matches_file(self.path / name):
                (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path / name, self.staging / name)
                self._keeps_job_directory = True

    def _remove_earlier_results(self, new_names: Collection[str]) -> None:
        # A job that is killed from here on must not take the remaining files for its own.
        self._write_state(self._command, _REPLACED_STATE)
        removed_names = self._obsolete_names.difference(new_names)
        for name in sorted(self._obsolete_names):
            self._release_path(name, is_needed=name not in removed_names)
        write_manifest(self.path, self._records)
        needed_directories = {posixpath.dirname(name) for name in new_names}
        for directory in {posixpath.dirname(name) for name in removed_names} - needed_directories:
            _remove_empty_directories(self.path / directory, self.path)
        for job_directory in self._list_other_job_directories():
            self._remove_job_directory(job_directory)
        self._write_state(self._command, self._job_id)

    def _release_path(self, name: str, is_needed: bool = True) -> None:
        """Remove a recorded file. One that was edited since is the user's: it stays, renamed if its path is needed."""
        record = self._records.pop(name, None)
        if record is None:
            return
        path = self.path / name
        if record.command != self._command and self._read_state(record.command) != _REPLACED_STATE:
            self._write_state(record.command, _REPLACED_STATE)  # that command cannot resume without its files
            self._remove_job_directory(_get_jobs_directory(self.path, record.command))
        if record.matches_file(path):
            path.unlink()
        elif is_needed and os.path.lexists(path):
            candidates = (path.with_stem(f"{path.stem}.edited-{number}") for number in count(1))
            backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
            path.rename(backup)
            logger.warning(f"{path} was edited after hilum wrote it, so it is kept as {backup.name}.")

    def _create_directory(self, name: str) -> None:
        """Create a directory with the permissions of the staged one, which may be private."""
        mode = (self.staging / name).stat().st_mode & 0o777
        (self.path / name).mkdir(mode=mode, parents=True, exist_ok=True)

    def _list_other_job_directories(self) -> list[Path]:
        return [path for path in self._job_directory.parent.glob("*") if path != self._job_directory]

    def _remove_job_directory(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        _remove_empty_directories(directory.parent, self.path)

    def _read_state(self, command: str) -> str:
        marker = self.path / f".hilum-{command}"
        return marker.read_bytes().decode(errors="replace").partition("\n")[0] if marker.is_file() else ""

    def _write_state(self, command: str, state: str) -> None:
        write_bytes(self.path / f".hilum-{command}", state.encode())


@contextmanager
def open_output_directory(
    path: Path, command: str, job_id: str, output_names: Collection[str], overwrite: bool, incremental: bool = True
) -> Iterator[OutputDirectory]:
    """Lock an output directory for one job, and commit the staged files when the block succeeds.

    After an interruption or an error, the staged files remain for the same job to resume from. After a `Refusal`
    they are deleted, unless the job had called `save_progress`.

    Args:
        path: The output directory, which is created if necessary.
        command: The name of the command. Several commands can share a directory.
        job_id: A hash of the command's inputs and options.
        output_names: Relative paths that the job is known to write, so that a conflict is refused before any work.
        overwrite: Whether the results of another job may be replaced.
        incremental: Whether a repeat of the same job adds to its earlier files. If not, it replaces them all.

    Raises:
        Refusal: If the directory is locked, holds other results and `overwrite` is false, or has a file that hilum
            did not write at one of the job's paths.
    """
    with _lock_directory(path):
        output = OutputDirectory(path, command, job_id)
        output._begin_job(output_names, overwrite, incremental)
        try:
            yield output
        except Refusal:
            output._abort_job()
            raise
        output._finish_job()


def has_unfinished_job(directory: Path, command: str) -> bool:
    """Return whether a job of `command` was started in `directory` and can be resumed."""
    return _get_jobs_directory(directory, command).is_dir()


def list_result_files(directory: Path) -> set[str]:
    """Return the relative POSIX paths of the results that hilum wrote in `directory`, which are never inputs."""
    names = {name for name, record in read_manifest(directory).items() if record.command in _RESULT_COMMANDS}
    return names | list_legacy_result_files(directory)


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    if path.exists() and not path.is_dir():
        raise Refusal(f"{path} is a file. Give --out a directory.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".hilum.lock").acquire(blocking=False)
    except Timeout:
        raise Refusal(f"Another hilum command is writing to {path}. Wait for it, or choose another --out.") from None
    with lock:
        yield


def _get_jobs_directory(directory: Path, command: str) -> Path:
    return directory / _WORK_DIRECTORY / f"{command}.job"


def _list_files(directory: Path) -> Iterator[str]:
    """Yield the relative POSIX paths of the completely written files, with those in subdirectories first."""
    for parent, _, file_names in os.walk(directory, topdown=False):
        prefix = Path(parent).relative_to(directory).as_posix()
        for file_name in sorted(file_names):
            if not TEMPORARY_SUFFIX.fullmatch(file_name):
                yield file_name if prefix == "." else f"{prefix}/{file_name}"


def _is_hidden(name: str) -> bool:
    return "/." in name


def _is_file_or_broken_link(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


def _remove_empty_directories(directory: Path, root: Path) -> None:
    with suppress(OSError):  # the directory is not empty
        while directory != root:
            directory.rmdir()
            directory = directory.parent
