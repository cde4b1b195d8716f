"""A cross-CTA row reduction: the programs that hold tiles of the same rows exchange their sums.

Those programs, called a team here, have consecutive numbers and stay on their SMs. Each sends every other a
message for each row: 16 bytes, written at once, of two sums and a 64-bit tag. The tag counts the exchanges.
No program gets more than one exchange ahead of another, so two sets of mailboxes are enough. They lie in a
workspace that is not cleared, which would take a kernel of its own. Instead, no launch leaves a tag behind.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .tiles import FAULT

MOST_MEMBERS = 32
_TAG = gl.constexpr(0x7FC5_B3A9_7FE1_0000)
_PATIENCE = 1 << 26  # polls, some 30 s. Only a team that cannot be resident all at once waits that long.
_AT_ONCE = gl.constexpr(4)  # messages that a thread polls

_SEND = gl.constexpr("""{
    .reg .pred p; .reg .b64 sums; .reg .b128 message;
    setp.ne.b32 p, $5, 0; mov.b64 sums, {$2, $3}; mov.b128 message, {sums, $4};
    @p st.relaxed.gpu.global.b128 [$1], message;
}""")
_POLL = """
    ld.relaxed.gpu.global.b128 message, [${address}]; mov.b128 {{sums{i}, tag}}, message;
    setp.ne.or.b64 missing, tag, $12, missing;"""
# A warp leaves the loop as one. If its threads left apart, every later shuffle would take a slow path.
_RECEIVE = gl.constexpr(f"""{{
    .reg .pred missing, bad; .reg .b32 polls; .reg .b64 tag, sums<4>; .reg .b128 message;
    mov.b32 polls, 0;
AGAIN:
    setp.eq.b32 bad, polls, {_PATIENCE}; {FAULT}
    add.s32 polls, polls, 1; mov.pred missing, 0;
    {"".join(_POLL.format(i=i, address=8 + i) for i in range(4))}
    vote.sync.any.pred missing, missing, -1; @missing bra.uni AGAIN;
    {" ".join(f"mov.b64 {{${i}, ${4 + i}}}, sums{i};" for i in range(4))}
}}""")


@gluon.constexpr_function
def layout(members: int, width: int) -> gl.DistributedLinearLayout:
    """The layout of (rows, peers). A row stays in the warp that has it in the epilogue, on two threads."""
    peers = max(2 * _AT_ONCE.value, 1 << (members - 1).bit_length())
    rows, low = [[1 << bit, 0] for bit in range(6)], (256 // width).bit_length() - 1
    registers = [[0, 1 << bit] for bit in range(1, peers.bit_length() - 1)]
    lanes = [[0, 1], *rows[low + 2 :], *rows[:low]]
    return gl.DistributedLinearLayout(registers, lanes, rows[low : low + 2], [], [64, peers])


@gluon.jit
def mailboxes(
    workspace: gl.tensor,
    rows: gl.tensor,
    peers: gl.tensor,
    unit: int,
    UNITS: gl.constexpr,
    TEAM: gl.constexpr,
) -> tuple:
    """Returns where to send, where to receive and which `peers` exist, for one consumer warpgroup."""
    me, peer = gl.program_id(0) % TEAM, gl.minimum(peers, TEAM - 1)
    first = gl.program_id(0) - me
    theirs = (((first + peer) * UNITS + unit) * 2 * TEAM + me) * 64 + rows
    mine = (((first + me) * UNITS + unit) * 2 * TEAM + peer) * 64 + rows
    return workspace + 4 * theirs, workspace + 4 * mine, peers < TEAM


@gluon.jit
def _send(to: gl.tensor, first: gl.tensor, second: gl.tensor, tag: gl.tensor, exists: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        _SEND, "=r,l,f,f,l,r", [to.to(gl.int64), first, second, tag, exists.to(gl.int32)], gl.int32, False, 1
    )


@gluon.jit
def pool(
    total: gl.tensor,
    squares: gl.tensor,
    post: gl.tuple,
    number: gl.tensor,
    TEAM: gl.constexpr,
    WIDTH: gl.constexpr,
) -> tuple:
    """Takes this tile's sum and squares about its own mean, and returns those of the whole rows."""
    outbox, inbox, exists = post
    OWN: gl.constexpr = total.type.layout
    POST: gl.constexpr = inbox.type.layout
    tag, half = _TAG + number.to(gl.int64), (number & 1) * (TEAM * 64 * 4)
    _send(outbox + half, gl.convert_layout(total, POST), gl.convert_layout(squares, POST), tag, exists)
    totals, parts = gl.inline_asm_elementwise(
        _RECEIVE,
        "=f,=f,=f,=f,=f,=f,=f,=f,l,l,l,l,l,l,l,l",
        [(inbox + half).to(gl.int64), tag],
        (gl.float32, gl.float32),
        False,
        _AT_ONCE,
    )
    whole = gl.sum(gl.where(exists, totals, 0.0), 1, keep_dims=True)
    away = totals / WIDTH - whole / (TEAM * WIDTH)
    spread = gl.sum(gl.where(exists, parts + WIDTH * away * away, 0.0), 1, keep_dims=True)
    return gl.convert_layout(whole, OWN), gl.convert_layout(spread, OWN)


@gluon.jit
def leave(post: gl.tuple, TEAM: gl.constexpr) -> None:
    """Clears the tags in the own mailboxes. Call it after the last exchange, when no more are sent."""
    _, inbox, exists = post
    zero = exists.to(gl.float32) * 0
    for half in gl.static_range(2):
        _send(inbox + half * (TEAM * 64 * 4), zero, zero, zero.to(gl.int64), exists)
