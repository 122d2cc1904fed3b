"""The task that the worker runs while the user is still choosing, so that the first real one starts at once."""

import progrip_core.pipeline.picking  # noqa: F401 (it imports the whole search)
from progrip_core.models import weights
from progrip_core.settings import Settings


def load_libraries_and_weights(settings: Settings) -> None:
    """Fill the cache of models. Importing this module has loaded the libraries."""
    weights.load_model(settings.weights, settings.device)
