"""A `gpu_common` runtime and float32 top-k kernels in plain NumPy, with no GPU API behind them.

Records that only kernels read are simpler here than in the shaders.
"""

import numpy as np

from surefoot._backends.gpu_common.checks import GROUP_REPORT, ROW_REPORT, checksum, fold
from surefoot._backends.gpu_common.protocol import RESCAN_THREADS, SCAN_THREADS, GpuLimits
from surefoot._backends.gpu_common.rows import GROUP, TILE
from surefoot._backends.gpu_common.shortlist import TASK
from surefoot._backends.gpu_common.slots import QUERY, keys_of, scores_of
from surefoot._errors import OutOfMemoryError

RESCANNED = np.dtype([("uppers", "f4", 32), ("group", "u4"), ("gap", "f4"), ("unused", "u4", 2)])


class NumpyRuntime:
    """A buffer is an array of bytes. One larger than `most_bytes` is out of memory."""

    def __init__(self, binding_bytes=1 << 30):
        self.limits = GpuLimits(binding_bytes, 1 << 30, 1 << 15, 256, 65535)
        self.most_bytes, self.refusals, self.submitted_costs = 1 << 30, 0, []

    def buffer(self, size):
        if size > self.most_bytes:
            self.refusals += 1
            raise OutOfMemoryError("planted")
        return np.zeros(size, np.uint8)

    def upload(self, array):
        return np.frombuffer(array.tobytes(), np.uint8).copy()

    def write(self, buffer, array, offset=0):
        buffer[offset : offset + array.nbytes] = self.upload(array)

    def download(self, buffer, dtype, count, offset=0):
        return np.frombuffer(buffer, dtype, count, offset).copy()

    def download_heads(self, *heads):
        return [buffer[:size].copy() for buffer, size in heads]

    def launches(self, steps, params):
        return zip(steps, params, strict=True)

    def submit(self, commands):
        self.submitted_costs.append([step.cost for step, _ in commands])
        for step, record in commands:
            params = dict(zip(record.dtype.names, record.item(), strict=True))
            step.kernel(_Launch(step.buffers, params, step.grid))

    def wait(self):
        pass

    release = wait


class NumpyKernels:
    def __init__(self, precision, measure):
        assert precision == "float32" and measure.by_product

    def scan(self, block, filtered):
        assert not filtered
        return _Launch.scan

    def list_groups(self):
        return _Launch.list_groups

    def rescan(self, filtered):
        return _Launch.rescan

    def list_rows(self):
        return _Launch.list_rows


class _Launch:
    def __init__(self, buffers, params, grid):
        self.buffers, self.grid = buffers, grid
        vars(self).update(params)

    def view(self, name, dtype, *shape):
        buffer, size = self.buffers[name], np.dtype(dtype).itemsize * int(np.prod(shape))
        return buffer[: len(buffer) // size * size].view(dtype).reshape(-1, *shape)

    def codes(self, slot):
        blocks = self.view("codes", "f4", self.words, self.block)
        return blocks[slot // self.block, :, slot % self.block]

    def tile(self, number):
        """The codes, and which rows are allowed."""
        codes = self.view("rows", "f4", self.words, 64)[number // self.stripes]
        bits = np.unpackbits(self.view("tiles", TILE)[number]["allowed"], bitorder="little")
        return codes, bits == 1

    def error(self, slot, tiles):
        _, length, residual = self.view("queries", QUERY)[slot]["factors"]
        factors = self.view("tiles", TILE)["factors"][tiles]
        return length * factors[..., 2] + residual * factors[..., 3]

    def tagged(self, *fields):
        """The last field is the record's position, which its tag replaces."""
        words = np.array([int(field) % 2**32 for field in (self.nonce, *fields)], np.uint32)
        return (*words[1:-1], fold(*words[:, None])[0])

    def scan(self):
        teams, slots = SCAN_THREADS // self.block, self.first_slot + np.arange(self.slots)
        queries, canary = self.codes(slots), self.view("queries", QUERY)["canary"][slots]
        for team in range(self.first * teams, (self.first + self.grid[1]) * teams):
            run, digest = team * self.stripes + self.stripe, np.zeros(self.slots, np.uint32)
            for tile in range(run, self.tiles, self.runs):
                codes, allowed = self.tile(tile)
                scores = np.where(allowed | (canary[:, None] > 0), queries @ codes + 0, -np.inf)
                maxima = scores.reshape(-1, 2, 32).max(axis=2)
                self.view("maxima", "f4", self.slots, 2)[tile] = maxima
                digest += fold(np.uint32(tile), *maxima.view(np.uint32).T)
                digest += canary & checksum(codes)
                digest += canary & checksum(self.view("tiles", TILE)[tile : tile + 1])
            runs = self.view("runs", "u4", self.runs, 4)[: self.slots, run]
            runs[:, 0], runs[:, 1] = digest, self.nonce

    def list_groups(self):
        tiles = np.arange(self.tiles)
        _, max_bias, *_, group_slack = self.view("tiles", TILE)["factors"][tiles].T
        for held in range(self.first, self.first + self.grid[0]):
            slot = self.first_slot + held
            query = self.view("queries", QUERY)[slot : slot + 1]
            maxima = self.view("maxima", "f4", self.slots, 2)[: self.tiles, held]
            error = self.error(slot, tiles)
            uppers = maxima + (max_bias + error)[:, None]
            lowers = uppers - ((1 + self.caution) * error + group_slack)[:, None]
            threshold = np.maximum(query["least"], np.sort(keys_of(lowers), None)[-self.k])[0]
            groups = np.flatnonzero(keys_of(uppers) >= threshold)
            kept = groups[: self.max_groups]
            self.view("lists", "u4", self.max_groups, 2)[slot, : len(kept), 0] = kept
            whole = len(groups) * (len(groups) <= self.max_groups)
            self.view("tasks", TASK)[slot] = slot, slot * self.max_groups, whole, threshold
            runs = self.view("runs", "u4", self.runs, 4)[held]
            self.view("group_reports", GROUP_REPORT)[slot] = self.tagged(
                *(len(groups), threshold, groups.sum(), runs[:, 0].sum()),
                int(checksum(self.codes(slot).copy())) + int(checksum(query)),
                *((runs[:, 1] == self.nonce).sum(), 0, slot),
            )

    def rescan(self):
        tasks = self.view("tasks", TASK)[: self.tasks]
        for item in range(self.first, min(self.last, self.first + self.grid[0] * RESCAN_THREADS)):
            slot, first, count, _ = tasks[np.searchsorted(tasks["first"], item, "right") - 1].item()
            if item >= first + count:
                continue
            group = int(self.view("lists", "u4", self.max_groups, 2)[slot, item - first, 0])
            tile, half = group // 2, slice(group % 2 * 32, group % 2 * 32 + 32)
            if tile % self.stripes == self.stripe:
                (codes, allowed), error = self.tile(tile), self.error(slot, tile)
                bias = self.view("groups", GROUP)["bias"][group]
                uppers = (self.codes(slot) @ codes)[half] + bias + error
                gap = (1 + self.caution) * error + self.view("tiles", TILE)["factors"][tile, 4]
                record = np.where(allowed[half], uppers, -np.inf), group, gap, 0
                self.view("rescanned", RESCANNED)[item] = record

    def list_rows(self):
        used = 0
        for number, task in enumerate(self.view("tasks", TASK)[: self.tasks]):
            found = self.view("rescanned", RESCANNED)[task["first"] :][: task["count"]]
            lowers = np.sort((found["uppers"] - found["gap"][:, None]).ravel())
            threshold = scores_of(np.array([task["threshold"]]))
            if 0 < self.k <= len(lowers):
                threshold = np.maximum(threshold, lowers[-self.k])
            kept = (found["uppers"] >= threshold) & (found["uppers"] > -np.inf)
            rows = self.view("groups", GROUP)["rows"][found["group"]][kept]
            pairs = np.stack([rows.view("u4"), found["uppers"][kept].view("u4")], axis=1)
            pairs = pairs[: len(rows) * (len(rows) <= self.capacity)]
            self.view("output", "u4", 2)[4 * self.tasks + used :][: len(pairs)] = pairs
            self.view("output", ROW_REPORT)[number] = self.tagged(
                *(len(rows), keys_of(threshold)[0], found["group"].sum(), len(found)),
                *(used, len(pairs), checksum(pairs), number),
            )
            used += len(pairs)
