import itertools

import pytest

from surefoot.formats import read


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    """Writes text or bytes to a file of this name, and reads it."""
    folder, numbers = tmp_path_factory.mktemp("files"), itertools.count()

    def write_and_read(content, name, **options):
        path = folder / f"{next(numbers)}-{name}"  # An earlier file may still be mapped.
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return write_and_read
