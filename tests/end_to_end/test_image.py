"""No Docker engine builds the image here, so this checks what it would be built from."""

from pathlib import PurePosixPath

import pytest

from tests.processes import PACKAGES, ROOT


@pytest.mark.parametrize("needed", [*PACKAGES, "pyproject.toml", "constraints.txt", "README.md", "LICENSE"])
def test_the_images_context_has_all_that_the_wheel_is_built_from(needed):
    lines = (ROOT / ".dockerignore").read_text().split()
    let_in = [line.removeprefix("!") for line in lines if line.startswith("!")]
    assert any(PurePosixPath(needed).is_relative_to(path) for path in let_in)
