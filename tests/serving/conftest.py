from functools import cache

import pytest

from truestep.cli import options


@pytest.fixture(autouse=True, scope="module")
def _with_one_parser():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(options, "build_parser", cache(options.build_parser))
        yield
