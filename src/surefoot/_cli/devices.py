"""`surefoot devices`."""

import argparse
import dataclasses
import json

from surefoot._devices import discovery, wgpu_gpus
from surefoot._protocol import DeviceInfo

_HEADINGS = ("NAME", "KIND", "VENDOR", "MODEL", "BACKEND", "MEMORY")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list; memory is in bytes")


def run(args: argparse.Namespace) -> int:
    devices = discovery.devices()
    if args.json:
        print(json.dumps([dataclasses.asdict(device) for device in devices], indent=2))
        return 0
    rows = [_HEADINGS, *map(_row, devices)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("", *_notes(devices), sep="\n")
    return 0


def _row(device: DeviceInfo) -> tuple[str, ...]:
    memory = "unknown" if device.memory is None else f"{device.memory / 2**30:.1f} GiB"
    return device.name, device.kind, device.vendor, device.model, device.backend, memory


def _notes(devices: list[DeviceInfo]) -> list[str]:
    gpus = discovery.gpus()
    if not gpus:
        return [f"No GPU can be used: {discovery.why_no_gpu()}."]
    notes = [f'The best GPU is {gpus[0].name}. "auto" keeps small jobs on the CPU.']
    if gpus[0].vendor != "Apple" and (why := discovery.why_not_triton()):
        notes.append(f"Triton does not drive every card: {why}.")
    for gpu in wgpu_gpus.find().usable:
        if gpu not in devices:
            notes.append(f"{gpu.name} reaches {gpu.model} through wgpu.")
        elif why := discovery.reserved(gpu):
            notes.append(f"{gpu.name} is used only by name: {why}.")
    return notes
