"""Plays out the barriers of a warp-specialised kernel from its compiled IR, with no GPU.

Triton's interpreter does not run Gluon, and on a GPU a mistake in a barrier hangs and says nothing. Only
scalars are computed here. A copy completes at once, and an MMA as late as its waits allow.
"""

import collections
import dataclasses
import math
import operator
import re

_VALUE = r"%[\w#-]+"  # a constant may be named %c-1_i32
_ARITHMETIC = {
    "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "divsi": operator.floordiv,
    "remsi": operator.mod, "andi": operator.and_, "xori": operator.xor, "minsi": min, "extui": int,
    "select": lambda condition, yes, no: yes if condition else no,
    "maxsi": max, "cmpi eq": operator.eq, "cmpi sgt": operator.gt, "cmpi slt": operator.lt,
    "cmpi sle": operator.le,
}  # fmt: skip


@dataclasses.dataclass
class Barrier:
    expected: int
    arrivals: int = 0
    bytes: int = 0
    """Those that it has been told to expect, less those that were copied."""

    def has_passed(self, parity):
        return self.arrivals // self.expected % 2 != parity and not self.bytes


class Rehearsal:
    """Program `program` of `programs`. Raises AssertionError on a deadlock or an overwritten block."""

    def __init__(self, ttgir, program, programs):
        self.products = []
        """The corners of the two blocks of each MMA, or None for one in registers."""
        self.descriptors = []
        """The descriptors of those blocks, numbered in the order in which their warp made them."""
        self._made, self._sources = collections.Counter(), {}
        self._grid = {"tt.get_program_id": program, "tt.get_num_programs": programs}
        self._barriers, self._blocks, self._in_flight = {}, {}, {}
        lines = ttgir[ttgir.index("tt.func") :].splitlines()[1:]
        assert not list(self._run(_nest(iter(lines)), {}))

    def _specialise(self, regions, values, captured):
        # Triton reuses a dead barrier's memory without invalidating it, which corrupts it now and then.
        assert {ring for ring, _ in self._barriers} <= set(captured), "a barrier is never used"
        groups = []
        for line, body in regions:
            groups.append(
                self._run(body, {**values, **dict(zip(re.findall(_VALUE, line), captured, strict=False))})
            )
        waiting = dict.fromkeys(reversed(groups), lambda: True)  # the producer runs as far ahead as it may
        while waiting:
            group = next((group for group, ready in waiting.items() if ready()), None)
            assert group, "deadlock"
            waiting[group] = next(group, None)
            if waiting[group] is None:
                del waiting[group]

    def _run(self, block, values):
        """Yields a test whenever it has to wait."""
        for position, (line, body) in enumerate(block):
            if not (match := re.match(r"(?:(%[\w-]+)(?::\d+)? = )?(\w+\.\w+)(.*?)(?: : | loc\(|$)", line)):
                continue
            result, op, rest = match.groups()
            names = re.findall(_VALUE, rest)
            args = [values.get(name) for name in names]
            if op == "scf.for":
                carried = args[5::2]
                for values[names[0]] in range(*args[1:4]):
                    values.update(zip(names[4::2], carried, strict=True))
                    carried = (yield from self._run(body, values)) or []
                values.update({f"{result}#{i}": value for i, value in enumerate(carried)})
                values[result] = next(iter(carried), None)
            elif op == "scf.if" and result and args[0] is not None:
                # Both branches are in the body, and the first ends with its `scf.yield`.
                second = next(i for i, (text, _) in enumerate(body) if text.startswith("scf.yield")) + 1
                picked = yield from self._run(body[0 if args[0] else second :], values)
                values.update({f"{result}#{i}": value for i, value in enumerate(picked)})
                values[result] = picked[0]
            elif op == "scf.yield":
                return args
            elif op == "ttg.warp_specialize":
                self._specialise([region for region in block[position + 1 :] if region[1]], values, args)
            elif op == "ttng.wait_barrier":
                yield lambda args=args: self._barriers[args[0]].has_passed(args[1])
            else:
                values[result] = self._step(op, rest, line, args, self._in_flight.setdefault(id(values), []))

    def _step(self, op, rest, line, args, in_flight):
        number = re.search(r"(?<![\w%#-])-?\d+\b|true|false", rest)
        match op.split(".")[1]:
            case "constant":
                return None if "dense" in rest else _integer(number[0])
            case "local_alloc":
                return object()
            case "memdesc_index":
                return tuple(args)
            case "memdesc_trans" | "memdesc_reshape" | "memdesc_subslice":
                return args[0]
            case "init_barrier":
                self._barriers[args[0]] = Barrier(int(number[0]))
            case "arrive_barrier":
                self._barriers[args[0]].arrivals += int(number[0]) * all(args[1:])
            case "barrier_expect":
                self._barriers[args[0]].arrivals += all(args[1:])
                self._barriers[args[0]].bytes += int(number[0]) * all(args[1:])
            case "reinterpret_tensor_descriptor":
                self._made[id(in_flight)] += 1
                return self._made[id(in_flight)] - 1
            case "async_tma_copy_global_to_local":
                descriptor, *corner, slot, barrier, _ = args
                sides, bits = re.search(r"-> !ttg.memdesc<([\dx]+)x[a-z]+(\d+)", line).groups()
                self._barriers[barrier].bytes -= math.prod(map(int, sides.split("x"))) * int(bits) // 8
                read = [slots for group in self._in_flight.values() for slots in group]
                assert not any(slot in slots for slots in read), "a block is overwritten under an MMA"
                self._blocks[slot], self._sources[slot] = tuple(corner), descriptor
            case "warp_group_dot":
                if "isAsync = true" in rest:
                    in_flight.append(args[:2])
                self.products.append((self._blocks.get(args[0]), self._blocks[args[1]]))
                self.descriptors.append((self._sources.get(args[0]), self._sources[args[1]]))
            case "warp_group_dot_wait":
                del in_flight[: max(0, len(in_flight) - int(number[0]))]
            case name if None not in args:
                function = _ARITHMETIC.get(f"{name}{rest.split(',')[0]}" if name == "cmpi" else name)
                return function(*args) if function else self._grid.get(op)


def _integer(text):
    return {"true": 1, "false": 0}[text] if text.isalpha() else int(text)


def _nest(lines):
    """(line, the region that it opens) for each line up to the end of this region."""
    block = []
    for line in map(str.strip, lines):
        if line.startswith("}"):
            if not line.endswith("{"):
                break
        else:
            block.append((line, _nest(lines) if line.endswith("{") else []))
    return block
