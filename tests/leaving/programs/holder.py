"""Orders: "take MIB", "free", "check", and "busy SECONDS". Each is answered with the driver's code."""

import os
import sys
import time

from support import driver

MARK = os.getpid().to_bytes(4)
taken = []


def take(size):
    driver.use()
    address = driver.allocate(int(size) << 20)
    taken.append(address)
    driver.write(address, MARK)


def free():
    driver.free(taken.pop())


def check():
    if any(driver.read(address, 4) != MARK for address in taken):
        sys.exit("The data has changed.")


def busy(seconds):
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end:
        check()
        time.sleep(0.005)


for line in sys.stdin:
    order, *arguments = line.split()
    try:
        globals()[order](*arguments)
        print(0, flush=True)
    except driver.DriverError as error:
        print(error.code, flush=True)
