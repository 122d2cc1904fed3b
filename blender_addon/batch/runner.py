"""One run of `progrip convert`: schedule the outdated files, and publish each result as it completes."""

import os
import pkgutil
import queue
import shutil
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from progrip_core.errors import ProgripError
from progrip_core.languages.registry import IMAGE_EXTENSIONS, IMAGE_LANGUAGES

from ..io.formats import INPUT_EXTENSIONS
from . import discovery, process_pool, report
from .job import ConversionConfig, ConversionJob, ConversionRecord, get_file_size
from .output_store import OutputStore, open_output_store

CompletedJobs = Generator[tuple[ConversionJob, ConversionRecord], None, None]


@dataclass(frozen=True)
class SchedulingConfig:
    """Parallelism, and the cost model of a run, in which time is proportional to input bytes."""

    max_default_process_count: int = 8  # Each process holds Blender and a network in memory.
    file_overhead_bytes: int = 200_000  # The fixed cost of one file, as an equivalent input size.
    startup_overhead_bytes: int = 8_000_000  # The cost of starting the processes, as an equivalent input size.
    interrupt_poll_seconds: float = 0.2  # On Windows, Ctrl-C does not interrupt a wait that has no timeout.


DEFAULT_SCHEDULING = SchedulingConfig()


def convert_batch(
    arguments: Sequence[str],
    output_directory: Path,
    config: ConversionConfig,
    *,
    process_count: int | None,
    scheduler_address: str | None,
    timeout: float,
    force: bool,
    scheduling: SchedulingConfig = DEFAULT_SCHEDULING,
) -> int:
    """Convert files, and print the outcome of each.

    Args:
        arguments: Files, directories and glob patterns.
        output_directory: Receives the outputs and report.json.
        config: Conversion settings for every file.
        process_count: Number of local processes. 0 is one per core, and None also applies the default maximum.
        scheduler_address: Dask scheduler to use instead of local processes.
        timeout: Time limit for one file, in seconds.
        force: Whether to convert files that are up to date.
        scheduling: Parallelism and cost model.

    Returns:
        The number of files that failed.
    """
    output_directory = output_directory.expanduser().resolve()
    fingerprint = config.compute_fingerprint()
    failure_count = 0
    with open_output_store(output_directory) as store:
        extensions = IMAGE_EXTENSIONS if config.language in IMAGE_LANGUAGES else INPUT_EXTENSIONS
        inputs = discovery.find_inputs(arguments, output_directory, store.records.values(), extensions)
        output_names = discovery.assign_output_names(inputs, store.get_published_records())
        input_paths = {*inputs, *(path.resolve() for path in inputs)}
        jobs = [
            ConversionJob(str(path), name, store.generate_staging_path(), config, timeout)
            for path, name in output_names.items()
        ]
        store.prune_records({job.output_filename for job in jobs})
        pending_jobs = [job for job in jobs if force or not store.is_up_to_date(job, fingerprint)]
        costs = {job: scheduling.file_overhead_bytes + get_file_size(job.input_path) for job in pending_jobs}
        pending_jobs.sort(key=costs.__getitem__, reverse=True)  # so that no large file runs alone at the end

        if scheduler_address:
            completed_jobs = _run_on_cluster(pending_jobs, scheduler_address)
        else:
            completed_jobs = _run_locally(pending_jobs, process_count, scheduling)
        with closing(completed_jobs):
            for job, record, progress_prefix in _track_progress(completed_jobs, costs, scheduling):
                record.recipe = fingerprint
                record = _publish_result(store, job, record, input_paths)
                failure_count += record.status == "failed"
                _print_record(record, progress_prefix)
        if config.preview:
            store.write_text_file("preview.html", report.render_preview_page(store.records.values()))
    converted_count = len(pending_jobs) - failure_count
    print(f"{converted_count} converted, {len(jobs) - len(pending_jobs)} up to date, {failure_count} failed")
    return failure_count


def _track_progress(
    completed_jobs: CompletedJobs, costs: dict[ConversionJob, int], scheduling: SchedulingConfig
) -> Iterator[tuple[ConversionJob, ConversionRecord, str]]:
    """Show a progress bar on a terminal. Elsewhere, yield the progress as a prefix for each log line."""
    start_time = time.monotonic()
    total_cost = sum(costs.values())
    completed_cost = 0
    bar_format = "{l_bar}{bar}| {elapsed}"
    with tqdm(desc=f"0/{len(costs)}", total=total_cost, bar_format=bar_format, leave=False, disable=None) as bar:
        for completed_count, (job, record) in enumerate(completed_jobs, 1):
            completed_cost += costs[job]
            seconds_per_byte = (time.monotonic() - start_time) / (scheduling.startup_overhead_bytes + completed_cost)
            remaining_time = tqdm.format_interval(seconds_per_byte * (total_cost - completed_cost))
            description = f"{completed_count}/{len(costs)}, {remaining_time} left"
            bar.set_description_str(description)
            bar.update(costs[job])
            yield job, record, f"[{description}] " if bar.disable else ""


def _publish_result(
    store: OutputStore, job: ConversionJob, record: ConversionRecord, input_paths: set[Path]
) -> ConversionRecord:
    """Store a job's outputs and record. Return `record`, or a failure record if publication fails."""
    try:
        if record.status == "converted":
            store.publish_outputs(job, record, input_paths)
    except ProgripError as error:
        record = job.create_failure_record(str(error))
    shutil.rmtree(job.staging_directory, ignore_errors=True)
    if record.error:
        record.error = record.error.replace(job.staging_directory, str(store.output_directory))
        store.add_record(record)
    return record


def _print_record(record: ConversionRecord, progress_prefix: str) -> None:
    if record.status == "failed":
        stream = sys.stderr
        lines = [f"{record.input}: {record.error}"]
    else:
        stream = sys.stdout
        lines = [f"{progress_prefix}{record.output}: {report.format_record_summary(record)}"]
        lines += [f"  {note}" for note in record.notes]
    for line in lines:
        tqdm.write(_escape_for_terminal(line, stream.encoding or "utf-8"), stream)
    stream.flush()


def _escape_for_terminal(text: str, encoding: str) -> str:
    """Escape line breaks, control sequences and unencodable characters, all of which file names can contain."""
    printable = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return printable.encode(encoding, "backslashreplace").decode(encoding)


def _run_locally(jobs: list[ConversionJob], process_count: int | None, scheduling: SchedulingConfig) -> CompletedJobs:
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if process_count is None:
        process_count = min(core_count, scheduling.max_default_process_count)
    process_count = max(1, min(len(jobs), process_count or core_count))
    thread_count = max(1, core_count // process_count)
    executor = ThreadPoolExecutor(process_count)
    try:
        futures = {executor.submit(process_pool.run_conversion_job, job, thread_count): job for job in jobs}
        completed_futures: queue.SimpleQueue[Future[ConversionRecord]] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(completed_futures.put)
        while futures:
            with suppress(queue.Empty):
                future = completed_futures.get(timeout=scheduling.interrupt_poll_seconds)
                yield futures.pop(future), future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        process_pool.kill_busy_processes()
        executor.shutdown()
        process_pool.close_idle_processes()


def _run_on_cluster(jobs: list[ConversionJob], scheduler_address: str) -> CompletedJobs:
    try:
        import distributed

        client = distributed.Client(scheduler_address)
    except ImportError as error:
        raise ProgripError("--scheduler needs Dask: pip install distributed") from error
    except (OSError, ValueError) as error:
        raise ProgripError(f"Cannot reach the Dask scheduler at {scheduler_address} ({error})") from error
    with client:
        workers = _select_workers(client)
        submitted = client.map(process_pool.run_conversion_job, jobs, pure=False, workers=workers)
        futures = dict(zip(submitted, jobs, strict=True))
        for future in distributed.as_completed(futures):
            job = futures.pop(future)
            try:
                record = future.result()
            except Exception as error:
                record = job.create_failure_record(f"The Dask cluster failed ({error!r})")
            yield job, record
        client.run(process_pool.close_idle_processes, on_error="ignore")


def _select_workers(client: Any) -> list[str] | None:
    """Return the Dask workers that can import ProGRIP, or None if all can, which admits workers that join later."""
    outcomes = client.run(pkgutil.resolve_name, f"{process_pool.__name__}:REPLY_PREFIX", on_error="return")
    errors = {address: outcome for address, outcome in outcomes.items() if isinstance(outcome, Exception)}
    if not errors:
        return None
    if len(errors) == len(outcomes):
        raise ProgripError(f"No Dask worker can import ProGRIP ({next(iter(errors.values()))}). Install it on each")
    for address, error in errors.items():
        tqdm.write(f"The Dask worker {address} is not used, since it cannot import ProGRIP ({error})", sys.stderr)
    return [address for address in outcomes if address not in errors]
