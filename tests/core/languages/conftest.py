import pytest

from examples.tiers_language import Tiers
from progrip_core.languages.registry import LANGUAGE_CLASSES, get_language


@pytest.fixture(scope="session", params=[*LANGUAGE_CLASSES, "tiers"])
def language(request):
    """Each shipped language, and the fourth one of the docs."""
    return Tiers() if request.param == "tiers" else get_language(request.param)
