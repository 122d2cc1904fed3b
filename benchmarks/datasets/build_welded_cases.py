"""Build the tracks `boolean`, `boolean-tuning` and `modeled`. Needs Debian's apt-get and dpkg."""

import argparse
from fnmatch import fnmatch
from itertools import product

from tqdm import tqdm

from benchmarks.datasets import artist_models, box_modeling, welded_cases
from benchmarks.harness import add_case_options

VARIANT_COUNT = 3  # Box models of each category and finish.


def main() -> None:
    """Download the models, and build the selected cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_options(parser)
    arguments = parser.parse_args()
    artist_models.download_models()
    for category, finish, index in product(box_modeling.CATEGORIES, box_modeling.FINISHES, range(VARIANT_COUNT)):
        if fnmatch(f"{category}-{finish}-{index}", arguments.only):
            welded_cases.build_modeled_case(category, finish, index, arguments.cases)
    models = [model for model in artist_models.list_models("train") if fnmatch(model.name, arguments.only)]
    for model in tqdm(models, unit="model"):
        welded_cases.build_boolean_case(model, arguments.cases)


if __name__ == "__main__":
    main()
