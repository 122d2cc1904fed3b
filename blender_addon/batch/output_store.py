"""The output directory: its records, the up-to-date check, and crash-safe publication of new outputs."""

import json
import shutil
import sqlite3
import uuid
from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path

from progrip_core import __version__
from progrip_core.errors import ProgripError
from progrip_core.files import write_atomically

from .job import (
    ConversionJob,
    ConversionRecord,
    compute_file_digest,
    get_file_signature,
    get_file_size,
    get_preview_filename,
)

REPORT_VERSION = 1
REPORT_FILENAME = "report.json"


class OutputStore:
    """The records of an output directory.

    report.json is written when a run ends. Until then each record goes to a journal, which survives a killed process.
    """

    def __init__(self, output_directory: Path, run_directory: Path, journal: sqlite3.Connection) -> None:
        """Load the report, then replay the journal of an interrupted run."""
        self.output_directory = output_directory
        self._run_directory = run_directory
        self._journal = journal
        rows = journal.execute("SELECT record FROM records ORDER BY rowid")
        records = _read_report(output_directory / REPORT_FILENAME)
        records += [ConversionRecord(**json.loads(text)) for (text,) in rows]
        self.records = {record.output: record for record in records}
        self._known_digests = {digest for record in self.records.values() for digest in record.written.values()}

    def generate_staging_path(self) -> str:
        """Return a unique directory path on the output's file system, so that publication is a rename."""
        return str(self._run_directory / uuid.uuid4().hex)

    def is_up_to_date(self, job: ConversionJob, fingerprint: str) -> bool:
        """Return whether a job can be skipped. An edited output counts as up to date, which preserves the edit."""
        record = self.records.get(job.output_filename)
        if not record or (record.status, record.input, record.recipe) != ("converted", job.input_path, fingerprint):
            return False
        expected_filenames = list(record.written)
        if job.config.preview:
            expected_filenames.append(get_preview_filename(job.output_filename))
        return (
            all(get_file_signature(path) == signature for path, signature in record.read.items())
            and all(get_file_size(self.output_directory / filename) for filename in expected_filenames)
            # All output formats of one input share its program, which a run with other settings may have replaced.
            and compute_file_digest(self.output_directory / job.program_filename)
            == record.written[job.program_filename]
        )

    def publish_outputs(self, job: ConversionJob, record: ConversionRecord, input_paths: set[Path]) -> None:
        """Move a job's staged files into the output directory.

        Old outputs are removed first, so a job that is interrupted at any point is not up to date.

        Raises:
            ProgripError: If an output would overwrite an input or cannot be written.
        """
        moves = {Path(job.staging_directory, name): self.output_directory / name for name in record.written}
        preview_path = self.output_directory / get_preview_filename(job.output_filename)
        try:
            for target in moves.values():
                if target.resolve() in input_paths or target in input_paths or str(target) in record.read:
                    raise ProgripError(f"The result would overwrite the input {target}. Choose another --out")
                target.parent.mkdir(parents=True, exist_ok=True)
            for target in filter(Path.is_file, {*moves.values(), preview_path}):
                self._remove_or_back_up(target, record)
            self.add_record(record)
            for staged_path, target in moves.items():
                staged_path.replace(target)
        except OSError as error:
            raise ProgripError(f"Cannot write {error.filename2 or error.filename}: {error.strerror}") from error

    def add_record(self, record: ConversionRecord) -> None:
        """Store a record and append it to the journal."""
        if record.status == "failed" and record.output in self.records:  # an earlier run's outputs still exist
            record.written = self.records[record.output].written
        self.records[record.output] = record
        self._journal.execute("INSERT INTO records VALUES (?)", [json.dumps(asdict(record))])

    def get_published_records(self) -> list[ConversionRecord]:
        """Return the records whose output is in the output directory."""
        return list(filter(self._is_published, self.records.values()))

    def prune_records(self, requested_outputs: set[str]) -> None:
        """Drop the records whose output is neither requested nor in the output directory."""
        self.records = {
            filename: record
            for filename, record in self.records.items()
            if filename in requested_outputs or self._is_published(record)
        }

    def write_text_file(self, filename: str, text: str) -> None:
        """Write a UTF-8 file in the output directory atomically."""
        write_atomically(self.output_directory / filename, text.encode(errors="backslashreplace"))

    def write_report(self) -> None:
        """Write all records to report.json."""
        files = [asdict(self.records[filename]) for filename in sorted(self.records)]
        report = {"version": REPORT_VERSION, "progrip": __version__, "files": files}
        self.write_text_file(REPORT_FILENAME, json.dumps(report, indent=1, ensure_ascii=False) + "\n")

    def _is_published(self, record: ConversionRecord) -> bool:
        return bool(record.written and get_file_signature(self.output_directory / record.output))

    def _remove_or_back_up(self, path: Path, record: ConversionRecord) -> None:
        """Remove an earlier output, but rename a file that was edited or that ProGRIP did not write."""
        if not path.stat().st_size or compute_file_digest(path) in self._known_digests.union(record.written.values()):
            path.unlink()
            return
        candidates = (path.with_name(f"{path.stem}.kept{number}{path.suffix}") for number in count(1))
        backup_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        record.notes.append(f"{path.name} was not as ProGRIP left it, and is kept as {backup_path.name}.")


@contextmanager
def open_output_store(output_directory: Path) -> Generator[OutputStore]:
    """Lock an output directory for one run, and write the report on exit. The SQLite lock ends with the process.

    Raises:
        ProgripError: If the directory is locked or not writable, or its report is invalid.
    """
    run_directory = output_directory / ".progrip-run"
    try:
        run_directory.mkdir(parents=True, exist_ok=True)
        with (
            ExitStack() as cleanup_stack,  # runs after the journal is closed
            closing(sqlite3.connect(run_directory / "journal", timeout=0, isolation_level=None)) as journal,
        ):
            journal.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS records (record); COMMIT"
            )
            for stale_directory in filter(Path.is_dir, run_directory.iterdir()):
                shutil.rmtree(stale_directory, ignore_errors=True)
            store = OutputStore(output_directory, run_directory, journal)
            try:
                yield store
            finally:
                if store.records:
                    store.write_report()
                # Registered only once the report contains the journal's records.
                cleanup_stack.callback(shutil.rmtree, run_directory, ignore_errors=True)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise ProgripError(f"Another progrip process is converting into {output_directory}") from error
        raise ProgripError(f"Cannot write in {output_directory}: {error}") from error
    except OSError as error:
        raise ProgripError(f"Cannot write in {output_directory}: {error.strerror}") from error


def _read_report(path: Path) -> list[ConversionRecord]:
    if not path.exists():
        return []
    try:
        report = json.loads(path.read_bytes())
        if report["version"] > REPORT_VERSION:
            raise ProgripError(f"{path} is from a newer ProGRIP. Update ProGRIP, or choose another --out")
        return [ConversionRecord(**entry) for entry in report["files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise ProgripError(f"{path} is damaged or is not ProGRIP's. Remove it, or choose another --out") from error
