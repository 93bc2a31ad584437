"""Loops within a step, as the IR's `loop`."""

from collections.abc import Callable, Sequence

from surefoot._graph.builder import Builder, Value
from surefoot._graph.shapes import take_rows

Body = Callable[[Builder, list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""Takes a builder, and the fixed and carried values in it. Gives the next carry, and outputs."""


def while_loop(body: Body, fixed: Sequence[Value], carry: Sequence[Value]) -> list[Value]:
    """The last carry. Its first value says whether to go on, and there are no outputs."""
    if carry[0].known is not None and not carry[0].known:
        return list(carry)
    return _loop(body, fixed, carry, None)


def scan(
    builder: Builder,
    body: Body,
    fixed: Sequence[Value],
    carry: Sequence[Value],
    stacks: Sequence[Value],
    length: int,
) -> list[Value]:
    """The last carry and the stacked outputs. A row of each stack follows the body's carry."""

    def counted(
        inner: Builder, given: list[Value], state: list[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        _, count, *now = state
        rows = [
            take_rows(x.reshape((1, length, x.size // length)), count.reshape((1, 1))).reshape(
                x.shape[1:]
            )
            for x in given[len(fixed) :]
        ]
        after, outputs = body(inner, given[: len(fixed)], [*now, *rows])
        return [count + 1 < length, count + 1, *after], outputs

    start = [builder.constant(True), builder.constant(0, "int32"), *carry]
    return _loop(counted, [*fixed, *stacks], start, length)[2:]


def _loop(
    body: Body, fixed: Sequence[Value], carry: Sequence[Value], length: int | None
) -> list[Value]:
    outer = carry[0].builder
    inner = Builder(outer)
    state = [inner.source("state", x.node.spec) for x in carry]
    given = [
        inner.source("state", x.node.spec) if x.known is None else inner.constant(x.known)
        for x in fixed
    ]
    after, outputs = body(inner, given, state)
    needed = inner.needed([*after, *outputs])
    passed = [
        (x, own)
        for x, own in zip(fixed, given, strict=True)
        if x.known is None and own.node_id in needed
    ]
    steady = [own for _, own in passed]
    graph = inner.finish([*state, *steady], [], [*after, *steady], outputs)
    loop = outer.add("loop", [*carry, *(x for x, _ in passed)], (), "bool", (graph, length))
    last = [
        x if new is old else outer.add("result", [loop], x.shape, x.dtype, (n,))
        for n, (x, old, new) in enumerate(zip(carry, state, after, strict=True))
    ]
    return last + [
        outer.add("result", [loop], (length or 0, *y.shape), y.dtype, (n,))
        for n, y in enumerate(outputs, start=len(graph.state))
    ]
