import re
from pathlib import Path

import pytest

from edgekit.backends.cuda import records


@pytest.mark.parametrize(("enum", "names"), [("Coding", records.CODINGS), ("Activation", records.ACTIVATIONS)])
def test_the_kernels_number_each_name_alike(enum, names):
    source = (Path(records.__file__).parent / "kernels" / "decode.cu").read_text()
    assert re.search(rf"enum {enum} {{ (.*) }}", source)[1].lower().split(", ") == list(names)
