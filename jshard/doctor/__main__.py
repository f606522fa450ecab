"""Checks every kernel and some stock programs on this machine's devices, and times them.

python -m jshard.doctor
python -m jshard.doctor --kernel attention,na2d --dtype float16

The report is Markdown, fit to paste in a bug. The exit status is 1 if a check fails.
"""

import contextlib
import os
from collections.abc import Sequence

from absl import app, flags

from jshard.doctor import report
from jshard.doctor.cases import CASES, RANDOM
from jshard.doctor.isolation import Worker

_KERNEL = flags.DEFINE_list("kernel", [], "The kernels and programs to check. By default, all.")
_DTYPE = flags.DEFINE_enum(
    "dtype",
    None,
    ["bfloat16", "float16", "float32"],
    "Of the attention kernels. By default float32 on CPUs, and else bfloat16.",
)
_TIMEOUT = flags.DEFINE_float("timeout", 120, "The seconds that one check may take.", lower_bound=1)


def main(argv: Sequence[str]) -> int:
    known = [name for name in [*CASES, RANDOM] if "," not in name]
    if unknown := [*argv[1:], *(name for name in _KERNEL.value if name not in known)]:
        raise app.UsageError(f"Unexpected {unknown}. --kernel takes any of {','.join(known)}.", 2)
    # A notebook's own process may hold most of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with contextlib.closing(Worker(_TIMEOUT.value)) as worker:
        return int(not report.examine(worker, _KERNEL.value, _DTYPE.value))


if __name__ == "__main__":
    app.run(main)
