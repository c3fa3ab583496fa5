"""Check, then time, jaxreg on a GPU: `python -m benchmarks.gpu [OPTIONS]`.

The options are those of `python -m benchmarks`.
"""

import os
import sys

from benchmarks.device_checks import check_default_device
from benchmarks.isolation import run_in_new_process
from benchmarks.runner import main

if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the GPU's memory
    run_in_new_process(check_default_device)
    sys.exit(main(["GPU", *sys.argv[1:]]))
