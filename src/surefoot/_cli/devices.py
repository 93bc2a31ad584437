"""`surefoot devices`."""

import argparse
import contextlib
import dataclasses
import json
import queue
import time
from typing import NoReturn

from surefoot._devices import hotplug, registry, remedies, routes
from surefoot._protocols.backend import DeviceInfo

_HEADINGS = ("NAME", "KIND", "VENDOR", "MODEL", "BACKEND", "MEMORY")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list; memory is in bytes")
    parser.add_argument(
        "--watch",
        action="store_true",
        help="then print a line whenever a GPU comes or goes, until Ctrl-C; with --json, print "
        "one JSON object a line, beginning with those that are present",
    )


def run(args: argparse.Namespace) -> int:
    if args.watch:
        _watch(args.json)
    devices = registry.devices()
    if args.json:
        print(json.dumps([dataclasses.asdict(device) for device in devices], indent=2))
    else:
        _print_table(devices)
    return 0


def _watch(as_json: bool) -> NoReturn:
    events: queue.SimpleQueue[hotplug.DeviceEvent] = queue.SimpleQueue()

    def show(kind: str, device: DeviceInfo) -> None:
        line = f"{time.strftime('%H:%M:%S')}  {kind}: {device.name} ({device.model}, {device.kind})"
        record = {"event": kind, "device": dataclasses.asdict(device)}
        print(json.dumps(record) if as_json else line, flush=True)

    with hotplug.watch(events.put):
        if as_json:
            for device in registry.devices():
                show("present", device)
        else:
            _print_table(registry.devices())
            print("Watching; press Ctrl-C to stop.", flush=True)
        while True:
            with contextlib.suppress(queue.Empty):  # Ctrl-C cannot end an endless wait on Windows
                event = events.get(timeout=1)
                show(event.kind, event.device)


def _print_table(devices: list[DeviceInfo]) -> None:
    rows = [_HEADINGS, *map(_row, devices)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("", *_notes(devices), sep="\n")


def _row(device: DeviceInfo) -> tuple[str, ...]:
    memory = "unknown" if device.memory is None else f"{device.memory / 2**30:.1f} GiB"
    return device.name, device.kind, device.vendor, device.model, device.backend, memory


def _notes(devices: list[DeviceInfo]) -> list[str]:
    gpus = registry.gpus()
    if not gpus:
        return [f"No GPU can be used: {registry.why_no_gpu()}.", *remedies.for_no_gpu()]
    notes = [f'The best GPU is {gpus[0].name}. "auto" keeps small jobs on the CPU.']
    if (quickest := routes.for_short_jobs()) and quickest != gpus[0]:
        notes.append(f"Short jobs on host data take {quickest.name}, which starts sooner.")
    for driver in registry.gpu_drivers()[:-1]:  # the last is the one that the others fall back on
        vendors = remedies.drivable(driver, {gpu.vendor for gpu in gpus})
        if vendors and (why := registry.why_not(driver)):
            notes.append(f"The {driver.name} backend does not drive every card: {why}.")
            notes += remedies.for_driver(driver, vendors)
    for gpu in registry.every_gpu():
        if gpu not in devices:
            notes.append(f"{gpu.name} reaches {gpu.model} through {gpu.backend}.")
        elif why := registry.reserved(gpu):
            notes.append(f"{gpu.name} is used only by name: {why}.")
    return notes
