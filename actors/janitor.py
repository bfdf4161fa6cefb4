"""Clear up after a private Ray, however its driver ends: `janitor.py FOLDER`.

When the driver is killed, Ray's core dies with it, but its agents linger for minutes and its folder stays.
A line on standard input says that Ray is up, and the end of the input that the driver has gone.
"""

import os
import shutil
import sys
from contextlib import suppress

import psutil


def main() -> None:
    driver, started = psutil.Process(os.getppid()), []
    sys.stdin.readline()
    with suppress(psutil.Error):
        started = [process for process in driver.children(recursive=True) if process.pid != os.getpid()]
    sys.stdin.read()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
