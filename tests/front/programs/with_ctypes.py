from stages import CHUNK, go_through

from support import driver

taken = []


def compute():
    driver.use()
    taken.append(driver.allocate(4))
    driver.fill(taken[0], 7, 4)
    return list(driver.read(taken[0], 4))


def tidy():
    while taken:
        driver.free(taken.pop())


go_through(compute, lambda step: taken.append(driver.allocate(CHUNK)), tidy)
