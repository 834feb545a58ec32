import platform
import subprocess
import sys

import pytest

_FAULTS_OF_A_SECOND_ROUND = """
import resource, sys
import truestep.__main__ as command
if sys.argv[1] == "command":
    command.main = lambda: 0
    command.run()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**21 for _ in range(50)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, "torch" in sys.modules)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_the_command_keeps_freed_memory_and_an_import_changes_nothing():
    def faults(use):
        count, has_torch = subprocess.check_output([sys.executable, "-c", _FAULTS_OF_A_SECOND_ROUND, use]).split()
        assert has_torch == b"False"  # which reads its own setting once
        return int(count)

    assert 10 * faults("command") < faults("import")
