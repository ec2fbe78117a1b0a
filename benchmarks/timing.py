"""Interleaved timing, and tables in Markdown."""

import random
import statistics
import time


def interleaved(calls, rounds=15, burst=0.03, sync=lambda: None):
    """Median seconds per call. Each round gives every contestant one burst, in a shuffled order."""

    def timed(call, repeats):
        sync()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        sync()
        return (time.perf_counter() - start) / repeats

    repeats = {name: max(1, int(burst / min(timed(call, 1), timed(call, 1)))) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(timed(calls[name], repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def duration(seconds):
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def header(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
