"""The binary refuses a libtorch that it was not built for."""

import os
import subprocess

from harness import roundpen


def test_another_version_is_named_with_its_file_and_the_fix(tmp_path):
    source, library = tmp_path / "other.c", tmp_path / "libother.so"
    source.write_text("unsigned long aoti_torch_abi_version() { return 2ul << 56 | 11ul << 48; }")
    subprocess.run([os.environ["CC"], "-shared", source, "-o", library], check=True, timeout=60)
    message = roundpen("doctor", status=2, env={"LD_PRELOAD": str(library)}).stderr
    assert f"built for libtorch 2.13, but {library} is 2.11" in message
    assert "LD_LIBRARY_PATH" in message
