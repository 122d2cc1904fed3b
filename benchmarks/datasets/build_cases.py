"""Build the benchmark's tracks, or with `--split train` the training models. Needs Debian's apt-get and dpkg."""

import argparse
from fnmatch import fnmatch
from functools import partial

from tqdm.contrib.concurrent import process_map

from benchmarks.datasets import artist_models, cases
from benchmarks.harness import add_case_options, get_core_count


def main() -> None:
    """Download the models, and build the selected cases in parallel."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser)
    parser.add_argument("--split", choices=["test", "train"], default="test")
    arguments = parser.parse_args()
    artist_models.download_models()
    models = [model for model in artist_models.list_models(arguments.split) if fnmatch(model.name, arguments.only)]
    process_map(
        partial(cases.build_model_cases, output_directory=arguments.cases),
        models,
        max_workers=get_core_count(),
        chunksize=1,
        unit="model",
    )


if __name__ == "__main__":
    main()
