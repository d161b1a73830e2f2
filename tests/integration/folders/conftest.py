from python_fixtures import *  # noqa: F403
