"""The command `ferrox`, which lives in the native library."""

import ctypes
import os
import signal
import sys

from ferrox import _libraries


def _main() -> int:
    # Python would hold an interrupt back until the call returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = (ctypes.c_char_p * len(sys.argv))(*map(os.fsencode, sys.argv))
    run = ctypes.CDLL(str(_libraries.plugin())).ferrox_main
    run.restype = ctypes.c_uint8
    return int(run(arguments, ctypes.c_size_t(len(arguments)), os.fsencode(_libraries.nvidia_search_path())))


if __name__ == "__main__":
    sys.exit(_main())
