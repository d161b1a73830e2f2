from python_fixtures import *  # noqa: F403
from release_support import release  # noqa: F401
