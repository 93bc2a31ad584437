"""WGSL for one launch."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from surefoot._backends.wgpu.graph.kernels import KernelSource, iterations
from surefoot._backends.wgpu.graph.layout import Layout
from surefoot._backends.wgpu.graph.schedule import Launch, Loop, Run, Stages, Task, TileTask, Wide
from surefoot._backends.wgpu.runtime import read_wgsl
from surefoot._protocols.loop import Slot

# Debian's lavapipe silently ends a shader's loops after 65,535 iterations in all.
_ITERATIONS = 60_000
# A dispatch with loops returns after about this many stages, each of at most a few microseconds.
_STAGES = 4096
# Every adapter binds a uniform buffer of 16 KiB.
_MOST_OFFSETS = 4000
_CHECKED = re.compile(r"\b(long_\w+|narrow)\(")


@dataclass
class _Section:
    """Stages with no loop among them. Then `flag` says whether to go to `body` or `onward`."""

    stages: list[list[Task]] = field(default_factory=list)
    flag: Slot | None = None
    body: int = 0
    onward: int = 0


class Shader:
    """last: it ends the step, and so counts it.
    whole: it is the whole step in one workgroup, and takes as many steps as it is told to.
    near: it is that, with `memory` kept in the workgroup's own.
    """

    def __init__(
        self, launch: Launch, layout: Layout, unroll: int, last: bool, whole: bool, near: bool
    ) -> None:
        self._launch, self._layout, self._unroll = launch, layout, unroll
        self._last, self._whole, self._near = last, whole, near
        self._sections = [_Section()]
        if isinstance(launch, Run):
            self._add_sections(launch.stages)
        stages = [stage for section in self._sections for stage in section.stages]
        in_turn = [task for stage in stages for task in stage]
        self._tasks = launch.tasks if isinstance(launch, Wide) else in_turn
        self._sources = self._kernels(tabled=not whole)
        if sum(len(source.offsets) for source in self._sources.values()) > _MOST_OFFSETS:
            self._sources = self._kernels(tabled=False)
        self._functions: dict[str, str] = {}
        self.offsets: list[int] = []
        """The table, for `Control`."""

        each = 2 + sum(iterations(task, unroll) for task in in_turn)
        self.passes = max(1, _ITERATIONS // each)
        """How often a dispatch may go through its stages."""
        self.pauses = False
        """Whether a dispatch may return before it has finished, to go on in the next."""
        if isinstance(launch, Run) and len(self._sections) > 1:
            self.passes = max(1, min(self.passes, _STAGES // len(stages)))
            self.pauses = whole or _passes(launch.stages) > self.passes
        self.source = self._source()
        self.may_overflow = any(_CHECKED.search(text) for text in self._functions)
        """Whether it computes an int64."""

    def _kernels(self, tabled: bool) -> dict[int, KernelSource]:
        addresses = self._layout.addresses
        return {id(t): KernelSource(t, addresses, self._unroll, tabled) for t in self._tasks}

    def _add_sections(self, stages: Stages) -> None:
        sections = self._sections
        for stage in stages:
            if not isinstance(stage, Loop):
                sections[-1].stages.append(stage)
                continue
            entry, body = sections[-1], len(sections)
            sections.append(_Section())
            self._add_sections(stage.stages)
            for section in (entry, sections[-1]):
                section.flag, section.body, section.onward = stage.flag, body, len(sections)
            sections.append(_Section())

    def _source(self) -> str:
        layout, main = self._layout, list(self._main())
        lines = [
            read_wgsl("graph", "step", "maths"),
            f"const STATE_WORDS = {layout.state_words}u;",
            f"const INPUT_WORDS = {layout.inputs.words}u;",
            f"const OUTPUT_WORDS = {layout.outputs.words}u;",
            f"const FIRST_OUTPUT = {layout.first_output}u;",
            f"const THREADS = {self._launch.threads}u;",
            f"const OFFSETS = {max(1, len(self.offsets) // 4)}u;",
            "@group(0) @binding(4) var<storage, read_write> "
            f"{'home' if self._near else 'memory'}: array<u32>;",
        ]
        if self._near:
            lines.append(f"var<workgroup> memory: array<u32, {layout.memory_words}>;")
        if panels := [task.tiling.vectors for task in self._tasks if isinstance(task, TileTask)]:
            lines.append(f"var<workgroup> panels: array<vec4<f32>, {max(panels)}>;")
            lines.append(read_wgsl("", "outer"))
        if len(self._sections) > 1:
            lines.append(read_wgsl("graph", "loops"))
        for text, name in self._functions.items():
            lines.append(f"fn {name}(range: u32, block: u32, thread: u32, table: u32) {{\n{text}}}")
        return "\n".join([*lines, *main])

    def _function(self, task: Task | TileTask) -> tuple[str, int]:
        """Its name, and where its offsets are now in the table."""
        source, start = self._sources[id(task)], len(self.offsets) // 4
        self.offsets += source.offsets
        return self._functions.setdefault(source.text, f"kernel_{len(self._functions)}"), start

    def _main(self) -> Iterator[str]:
        yield "@compute @workgroup_size(THREADS)"
        yield "fn main(@builtin(local_invocation_index) thread: u32,"
        yield "        @builtin(workgroup_id) at: vec3<u32>,"
        yield "        @builtin(num_workgroups) grid: vec3<u32>) {"
        yield "let block = at.x + at.y * grid.x;"
        yield "zero = control.zero;"
        # FXC can refuse a barrier in a loop whose condition reads a buffer.
        yield "let steps = control.steps;"
        looping = len(self._sections) > 1
        words, start = (self._layout.memory_words, "") if looping else ("STATE_WORDS", "now + ")
        each_word = f"for (var w = thread; w < {words}; w += THREADS)"
        yield "now = control.now;"
        if self._near:
            yield f"{each_word} {{ memory[{start}w] = home[{start}w]; }}"
            yield "workgroupBarrier();"
        if self._whole:
            yield from self._steps_with_loops() if looping else self._steps()
        else:
            yield "let first = memory[now];"
            yield "begin_step(now, first);"
            if looping:
                yield from self._once_with_loops()
            else:
                yield from self._wide() if isinstance(self._launch, Wide) else self._in_turn(0)
            if self._last:
                yield "if block == 0u && thread == 0u { memory[then] = first + 1u; }"
        if self._near:
            yield "workgroupBarrier();"
            yield f"{each_word} {{ home[{start}w] = memory[{start}w]; }}"
        yield "}"

    def _wide(self) -> Iterator[str]:
        alike: dict[tuple[str, int], list[Task | TileTask]] = defaultdict(list)
        for task in self._tasks:
            alike[self._sources[id(task)].text, task.blocks].append(task)
        start = 0
        for (_, blocks), tasks in alike.items():
            (name, table), *_ = [self._function(task) for task in tasks]
            own, vectors = f"(block - {start}u)", len(self._sources[id(tasks[0])].offsets) // 4
            call = f"{name}(0u, {own}, thread, {table}u);"
            if len(tasks) > 1:
                entry = f"{table}u + {own} / {blocks}u * {vectors}u"
                call = f"{name}(0u, {own} % {blocks}u, thread, {entry});"
            yield f"if {own} < {blocks * len(tasks)}u {{ {call} }}"
            start += blocks * len(tasks)

    def _in_turn(self, section: int) -> Iterator[str]:
        own = "block" if self._launch.workgroups > 1 else "0u"
        for stage in self._sections[section].stages:
            for task in stage:
                name, table = self._function(task)
                if task.blocks == 1:
                    yield f"{name}({own}, 0u, thread, {table}u);"
                else:
                    call = f"{name}({own}, b, thread, {table}u);"
                    yield f"for (var b = 0u; b < {task.blocks}u; b++) {{ {call} }}"
            yield "workgroupBarrier();" if self._near else "storageBarrier();"

    def _steps(self) -> Iterator[str]:
        yield "let first = memory[now];"
        yield "begin_step(now, first);"
        yield "for (var taken = 1u; taken <= steps; taken++) {"
        yield from self._in_turn(0)
        yield "begin_step(then, first + taken);"
        yield "}"
        yield "if thread == 0u { memory[now] = first + steps; }"

    def _once_with_loops(self) -> Iterator[str]:
        yield "var section = agreed(thread, outputs[RESUME_AT]);"
        yield f"for (var passes = 0u; passes < {self.passes}u; passes++) {{"
        yield from self._sections_in_turn()
        yield "break; }}"
        yield "if thread == 0u { outputs[RESUME_AT] = section; }"

    def _steps_with_loops(self) -> Iterator[str]:
        """Each dispatch goes on from the last, until all of the batch's steps are taken."""
        yield "var section = agreed(thread, outputs[RESUME_AT]);"
        yield "var taken = agreed(thread, outputs[STEPS_TAKEN]);"
        yield "begin_step(select(now, STATE_WORDS - now, taken % 2u == 1u), taken);"
        yield f"for (var passes = 0u; passes < {self.passes}u && taken < steps; passes++) {{"
        yield from self._sections_in_turn()
        yield "taken++; begin_step(then, taken); }}"
        yield "if thread == 0u {"
        yield "outputs[RESUME_AT] = section; outputs[STEPS_TAKEN] = taken; memory[now] = taken; }"

    def _sections_in_turn(self) -> Iterator[str]:
        """It leaves the last section's braces open."""
        for number, section in enumerate(self._sections):
            yield f"if section == {number}u {{"
            yield from self._in_turn(number)
            if section.flag is None:
                yield "section = 0u;"
            else:
                flag = f"agreed(thread, memory[{self._layout.addresses[section.flag].offset}u])"
                yield f"section = select({section.onward}u, {section.body}u, {flag} != 0u); }}"


def _passes(stages: Stages) -> float:
    """An upper limit on how often a launch goes through its sections."""
    loops = [stage for stage in stages if isinstance(stage, Loop)]
    return 1 + sum((loop.repeats or float("inf")) * _passes(loop.stages) for loop in loops)
