"""The location of the kernels' cache."""

import runpy

KERNEL_MODULE = """
from nr_positioning.core.jit import compile_kernel

@compile_kernel
def add_one(value):
    return value + 1
"""


def test_symlinked_module_shares_the_cache_of_its_target(tmp_path):
    source_path = tmp_path / "kernel.py"
    source_path.write_text(KERNEL_MODULE)
    link_path = tmp_path / "install/kernel.py"
    link_path.parent.mkdir()
    link_path.symlink_to(source_path)

    source_kernel, linked_kernel = (runpy.run_path(str(path))["add_one"] for path in (source_path, link_path))

    assert linked_kernel.stats.cache_path == source_kernel.stats.cache_path
