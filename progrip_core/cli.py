"""The commands `train`, `finetune` and `evaluate`, which need no Blender. The add-on's command line extends them.

Only the standard library and configuration classes are imported until a command runs, so that `--help` is instant.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from progrip_core import __version__
from progrip_core.errors import ProgripError
from progrip_core.evaluation.config import EvaluationConfig
from progrip_core.languages.registry import DEFAULT_LANGUAGE, LANGUAGE_CLASSES, get_language
from progrip_core.settings import GeometryMode, Settings
from progrip_core.training.config import DEFAULT_PAPER_SLOTS, UnsupervisedConfig
from progrip_core.training.plad.config import PladMethod, Tuning

if TYPE_CHECKING:
    from progrip_core.data.readers import MeshReader

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
CommandBuilder = Callable[[argparse.ArgumentParser], None]
_log = partial(print, flush=True)


def main(
    argv: Sequence[str] | None = None,
    extra_commands: Sequence[tuple[str, str, CommandBuilder]] = (),
    reader: "MeshReader | None" = None,
) -> int:
    """Parse the command line and run the command.

    Args:
        argv: Arguments without the program name. Defaults to `sys.argv[1:]`.
        extra_commands: The name, summary and builder of each further command. A builder sets the default `run`.
        reader: Reads mesh files in Blender's axes. The default uses trimesh, and cannot read .blend, FBX or USD.

    Returns:
        The exit code: 0 on success, 1 if a file failed, 2 on an error, 130 after Ctrl-C.
    """
    parser = argparse.ArgumentParser("progrip", description="Rebuild meshes as parts, with every repeat linked.")
    parser.add_argument("--version", action="version", version=f"progrip {__version__}")
    parser.set_defaults(reader=reader)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, build_command in (
        *extra_commands,
        ("train", "train the network from random weights, on unlabeled meshes", _build_train_command),
        ("finetune", "adapt the network to unlabeled meshes", _build_finetune_command),
        ("evaluate", "measure the paper's metrics on shapes", _build_evaluate_command),
    ):
        build_command(subparsers.add_parser(name, help=summary))
    try:
        arguments = parser.parse_args(argv)
        return int(arguments.run(arguments))
    except SystemExit as exit_request:  # argparse exits, but Blender expects a return value.
        return int(exit_request.code or 0)
    except ProgripError as error:
        print(f"progrip: {error}", file=sys.stderr)
        return EXIT_ERROR
    except OSError as error:  # Typically a full disk.
        print(f"progrip: {error}. Fix that, and run the same command again to resume", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        print("progrip: stopped. Run the same command again to resume", file=sys.stderr)
        return EXIT_INTERRUPTED


def add_network_arguments(
    parser: argparse.ArgumentParser, has_weights: bool = True, precision: str | None = None
) -> None:
    """Add --device, --weights if `has_weights`, and --precision if its default `precision` is given."""
    add = parser.add_argument_group("network").add_argument
    if has_weights:
        add("--weights", type=Path, metavar="FILE", help="other weights than those that come with ProGRIP")
    add("--device", metavar="D", help="cpu, cuda, cuda:1 or mps (default: the best available)")
    if precision:
        add("--precision", choices=["float32", "bf16"], default=precision,
            help="of the point encoder (default: %(default)s)")  # fmt: skip


def add_language_argument(parser: argparse.ArgumentParser) -> None:
    """Add --language. A command calls `reject_other_options` if it is not the default."""
    parser.set_defaults(parser=parser)
    parser.add_argument("--language", choices=[DEFAULT_LANGUAGE, *LANGUAGE_CLASSES], default=DEFAULT_LANGUAGE,
        type=str.lower, help="all but the default, %(default)s, are coarse; csg2d reads images")  # fmt: skip


def reject_other_options(arguments: argparse.Namespace, *supported: str) -> None:
    """Raise ProgripError if an option that `--language` would ignore is given. `supported` names the others' dests."""
    for action in arguments.parser._actions:
        is_supported = action.dest in ("directory", "out", "language", "weights", "device", *supported)
        if not is_supported and getattr(arguments, action.dest, action.default) != action.default:
            raise ProgripError(f"{'/'.join(action.option_strings)} does not apply to --language {arguments.language}")


def parse_number(text: str, minimum: float, maximum: float, unit: str) -> float:
    """Parse an argument that must be from `minimum` to `maximum`. The error message names `unit`."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not minimum <= number <= maximum:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of {unit} from {minimum:,} to {maximum:,}")
    return number


def parse_count(text: str) -> int:
    """Parse an argument that must be a non-negative integer."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


parse_seconds = partial(parse_number, minimum=0.001, maximum=1_000_000, unit="seconds")
_parse_minutes = partial(parse_number, minimum=0.001, maximum=1_000_000, unit="minutes")
_parse_length_penalty = partial(parse_number, minimum=0.001, maximum=100, unit="points")


def _add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_argument(parser)
    add = parser.add_argument_group("shapes").add_argument
    add("directory", type=Path, metavar="MESH_DIR", help="meshes, Occupancy Networks' samples or ShapeNetPart")
    add("--jobs", type=parse_count, metavar="N", help="files to prepare at a time (default: one per core, up to 8)")
    add("--cache", type=Path, metavar="DIR", help="for prepared shapes (default: ~/.cache/progrip/shapes)")


def _build_train_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write weights for --weights. If it is stopped, the same command resumes from a checkpoint."
    parser.set_defaults(run=_run_train)
    _add_dataset_arguments(parser)
    add_network_arguments(parser, has_weights=False, precision=UnsupervisedConfig.precision)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="FILE", help="the weights; FILE.run holds the run until then")
    add("--preset", choices=["default", "paper"], default="default",
        help="paper: a global feature, N parts by M poses and no mirrors")  # fmt: skip
    add("--slots", nargs=2, type=parse_count, metavar=("N", "M"),
        help="for the paper preset (default: {} {})".format(*DEFAULT_PAPER_SLOTS))  # fmt: skip

    add = parser.add_mutually_exclusive_group().add_argument
    add("--minutes", type=_parse_minutes, metavar="N", help="fit the whole run into this time")
    add("--steps", type=parse_count, default=UnsupervisedConfig.step_count, metavar="N",
        help="or take this many steps (default: %(default)s)")  # fmt: skip

    add = parser.add_argument_group("running").add_argument
    add("--batch", type=parse_count, metavar="N", help="shapes per step and process (default: by stage and device)")
    add("--checkpoint-seconds", type=parse_seconds, default=UnsupervisedConfig.checkpoint_seconds, metavar="S",
        help="between checkpoints (default: %(default)g)")  # fmt: skip


def _build_finetune_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write weights that score no worse on held-out shapes. The same command resumes after a stop."
    parser.set_defaults(run=_run_finetune)
    _add_dataset_arguments(parser)
    add_network_arguments(parser, precision=Tuning.precision)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="FILE", help="the weights; FILE.checkpoint holds the run until then")
    add("--minutes", type=_parse_minutes, default=Tuning.minutes, metavar="N",
        help="about how long to take (default: %(default)g)")  # fmt: skip
    add("--methods", nargs="+", choices=get_args(PladMethod), default=Tuning.methods, type=str.lower,
        help=f"mixed evenly (default: {' '.join(Tuning.methods)}). rl is the policy-gradient baseline")  # fmt: skip
    add("--charge", type=_parse_length_penalty, default=Tuning.charge, metavar="POINTS",
        help="of f@1%% that a part must gain (default: %(default)g)")  # fmt: skip
    add("--no-encoder", dest="encoder", action="store_false", help="freeze the point encoder, and so the segments")


def _build_evaluate_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Print the paper's table, and write DIR/evaluation.json and each point's part labels."
    parser.set_defaults(run=_run_evaluate)
    _add_dataset_arguments(parser)
    add_network_arguments(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the directory for the results")
    add("--train", type=Path, metavar="DIR", help="the shapes that vote on labels (default: the training split)")
    add("--voters", type=parse_count, default=EvaluationConfig.max_voting_shapes, metavar="N",
        help="maximum number of voting shapes per category (default: %(default)s)")  # fmt: skip
    add("--segments", type=parse_count, default=EvaluationConfig.segment_count, metavar="N",
        help="that a category's shapes have in common (default: %(default)s)")  # fmt: skip
    add("--geometry", choices=get_args(GeometryMode), default=EvaluationConfig.settings.geometry,
        help="default: %(default)s")  # fmt: skip
    add("--no-refine", action="store_true", help="measure the network's own program, as the paper does")


def _run_train(arguments: argparse.Namespace) -> int:
    if arguments.language != DEFAULT_LANGUAGE:
        return _run_language_training(arguments)
    start_time = time.monotonic()
    if arguments.slots and arguments.preset != "paper":
        raise ProgripError("--slots needs --preset paper: the default layout has no fixed number of parts or poses")
    with _require_training_libraries():
        from progrip_core.training.unsupervised import train_unsupervised

    part_count, pose_count = arguments.slots or DEFAULT_PAPER_SLOTS
    config = UnsupervisedConfig(
        minutes=arguments.minutes,
        step_count=arguments.steps,
        slots=(part_count, pose_count) if arguments.preset == "paper" else None,
        batch_size=arguments.batch,
        device=arguments.device,
        precision=arguments.precision,
        checkpoint_seconds=arguments.checkpoint_seconds,
        job_count=arguments.jobs,
        cache_directory=arguments.cache,
    )
    train_unsupervised(arguments.directory, arguments.out, config, _get_reader(arguments), _log, start_time)
    return 0


def _run_finetune(arguments: argparse.Namespace) -> int:
    if arguments.language != DEFAULT_LANGUAGE:
        return _run_language_finetuning(arguments)
    with _require_training_libraries():
        from progrip_core.data.dataset import prepare_dataset
        from progrip_core.training.distributed import create_accelerator
        from progrip_core.training.plad.finetune import finetune_model, validate_finetuning_config

    arguments.methods = tuple(sorted(set(arguments.methods)))  # Their order is part of a checkpoint's run id.
    tuning = Tuning(**{field.name: getattr(arguments, field.name) for field in fields(Tuning)})
    validate_finetuning_config(arguments.out, tuning)  # Before the dataset is prepared, which can take long.
    reader = _get_reader(arguments)
    with create_accelerator(tuning.device, tuning.precision).local_main_process_first():
        shapes = prepare_dataset(arguments.directory, arguments.cache, arguments.jobs, reader, _log, split="train")
    finetune_model(shapes, arguments.out, tuning, _log)
    return 0


def _run_evaluate(arguments: argparse.Namespace) -> int:
    if arguments.language != DEFAULT_LANGUAGE:
        return _run_language_evaluation(arguments)
    with _require_training_libraries():
        from progrip_core.evaluation.runner import evaluate_directory, format_report_table

    config = EvaluationConfig(
        settings=Settings(
            geometry=arguments.geometry,
            refine=not arguments.no_refine,
            weights=arguments.weights and str(arguments.weights),
            device=arguments.device,
        ),
        train_directory=arguments.train,
        max_voting_shapes=arguments.voters,
        segment_count=arguments.segments,
        job_count=arguments.jobs,
        cache_directory=arguments.cache,
    )
    report = evaluate_directory(arguments.directory, arguments.out, config, _get_reader(arguments))
    print(format_report_table(report))
    return int(bool(report["failed"]))


def _run_language_training(arguments: argparse.Namespace) -> int:
    reject_other_options(arguments, "minutes", "steps", "batch", "checkpoint_seconds")
    if 0 in (arguments.steps, arguments.batch):
        raise ProgripError(f"--steps and --batch must be at least 1, got {arguments.steps} and {arguments.batch}")
    with _require_training_libraries():
        from progrip_core.training.languages import commands

    language = get_language(arguments.language)
    defaults = commands.LanguageRunConfig.pretraining
    pretraining = replace(
        defaults,
        step_count=arguments.steps,
        batch_size=arguments.batch or defaults.batch_size,
        checkpoint_seconds=arguments.checkpoint_seconds,
    )
    seconds = 60 * (arguments.minutes or math.inf)
    config = commands.LanguageRunConfig(seconds, device=arguments.device, pretraining=pretraining, log=_log)
    commands.validate_language_run(language, arguments.out, config)
    shapes = commands.read_training_shapes(language, arguments.directory, _get_reader(arguments), _log)
    commands.train_language(language, *shapes, arguments.out, config)
    return 0


def _run_language_finetuning(arguments: argparse.Namespace) -> int:
    reject_other_options(arguments, "minutes", "methods")
    with _require_training_libraries():
        from progrip_core.languages.weights import load_network
        from progrip_core.training.languages import commands

    language = get_language(arguments.language)
    methods = tuple(sorted(set(arguments.methods)))
    config = commands.LanguageRunConfig(60 * arguments.minutes, methods=methods, device=arguments.device, log=_log)
    commands.validate_language_run(language, arguments.out, config, arguments.weights)
    network = load_network(language, arguments.weights, arguments.device)
    shapes = commands.read_training_shapes(language, arguments.directory, _get_reader(arguments), _log)
    commands.finetune_language(network, *shapes, arguments.out, config)
    return 0


def _run_language_evaluation(arguments: argparse.Namespace) -> int:
    reject_other_options(arguments, "no_refine")
    with _require_training_libraries():
        from progrip_core.evaluation.languages import evaluate_language, format_language_report
        from progrip_core.languages.weights import load_network

    network = load_network(get_language(arguments.language), arguments.weights, arguments.device)
    is_polished = not arguments.no_refine
    report = evaluate_language(network, arguments.directory, arguments.out, is_polished, _get_reader(arguments))
    print(format_language_report(report))
    return int(bool(report["failed"]))


def _get_reader(arguments: argparse.Namespace) -> "MeshReader":
    from progrip_core.data.readers import read_mesh_in_blender_axes

    return arguments.reader or read_mesh_in_blender_axes


@contextmanager
def _require_training_libraries() -> Generator[None, None, None]:
    """Report a missing import as a ProgripError. The extension's zip and a plain install lack the `train` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ProgripError(f"Training needs {error.name}. In ProGRIP's source, run: pip install '.[train]'") from error


if __name__ == "__main__":
    sys.exit(main())
