"""Timing for comparisons. Speed drifts on a shared machine, so rivals take turns."""

import statistics
import time
import tracemalloc


def race(contenders, rounds=7, seconds=0.03):
    """Seconds for one call of each function in a dict: the median over the rounds."""
    repeats = {name: max(1, int(seconds / min(once(f), once(f)))) for name, f in contenders.items()}
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, f in contenders.items():
            time.sleep(0.02)  # the previous contender's worker threads spin for a while
            if repeats[name] > 1:
                f()
            start = time.perf_counter()
            for _ in range(repeats[name]):
                f()
            samples[name].append((time.perf_counter() - start) / repeats[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def once(f):
    start = time.perf_counter()
    f()
    return time.perf_counter() - start


def peak_bytes(f):
    """The most memory that Python and NumPy hold during a call, beyond what they held before."""
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"
