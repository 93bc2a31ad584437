"""Splits a kernel into parts that share no work, so that different workgroups can run them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from surefoot._protocols.loop import Fold, Kernel, Let, Product, Put


def split(kernel: Kernel) -> list[Kernel]:
    """No part has two products, or a product and a fold. To that end it may repeat instructions."""
    needs: dict[str, int] = defaultdict(int)  # a bit for each put that depends on the name
    for number, put in enumerate(kernel.puts):
        for name in (put.name, put.at):
            needs[name] |= 1 << number
    for part in reversed(kernel.body):
        for name in _operands(part):
            needs[name] |= needs[part.name]

    products = [needs[part.name] for part in kernel.body if isinstance(part, Product)]
    folds = [needs[part.name] for part in kernel.body if isinstance(part, Fold)]

    def is_allowed(puts: int) -> bool:
        count = sum(bool(puts & each) for each in products)
        return count + any(puts & each for each in folds) <= 1

    groups = [1 << number for number in range(len(kernel.puts))]
    for shared in dict.fromkeys([*products, *folds, *(needs[name] for name in _computed(kernel))]):
        joined = sum(group for group in groups if group & shared)
        if joined and is_allowed(joined):
            groups = [group for group in groups if not group & shared] + [joined]
    return [
        _part(kernel, [put for n, put in enumerate(kernel.puts) if group >> n & 1], group, needs)
        for group in groups
    ]


def _part(kernel: Kernel, puts: list[Put], group: int, needs: Mapping[str, int]) -> Kernel:
    """Its instructions are in the order of their first use, its folds and products first.

    So parts that do the same to other arrays, such as each layer's update, come out alike and share
    their code, whichever of them first used a value that they have in common.
    """
    left = {part.name: part for part in kernel.body if needs[part.name] & group}
    first = [name for name, part in left.items() if not isinstance(part, Let)]
    stack = [*first, *(name for put in puts for name in (put.name, put.at))][::-1]
    body = []
    while stack:
        if (part := left.get(stack[-1])) is None:
            stack.pop()
        elif missing := [name for name in _operands(part) if name in left]:
            stack += reversed(missing)
        else:
            body.append(left.pop(stack.pop()))
    return Kernel(kernel.size, body, puts)


def _operands(part: Let | Fold | Product) -> Iterable[str]:
    if isinstance(part, Fold):
        return [part.term, *(name for let in part.body for name in let.operands)]
    return part.operands if isinstance(part, Let) else ()


def _computed(kernel: Kernel) -> Iterable[str]:
    """The values that differ between elements, and take more than a load to get."""
    varying = {"i"}
    for part in kernel.body:
        if not isinstance(part, Let) or varying.intersection(part.operands):
            varying.add(part.name)
            if isinstance(part, Let) and part.dtype != "index" and part.op != "load":
                yield part.name
