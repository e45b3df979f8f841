"""Refuses a loop that Triton would compile wrongly and the interpreter would run rightly.

Triton carries a variable round a loop only if one pass leaves it a different value. So after `a = b`, a loop that says
`a, b = b, f()` keeps the first `a` for ever.
"""

import functools
from unittest import mock

from triton.compiler.code_generator import CodeGenerator


@functools.cache
def refuse_lost_carries():
    find_carries = CodeGenerator._find_carries

    def checked(self, node, liveins, ignore=frozenset()):
        with mock.patch.object(self, "set_value", wraps=self.set_value) as set_value:
            carried = find_carries(self, node, liveins, ignore)
        assigned = {call.args[0] for call in set_value.call_args_list}
        lost = assigned.intersection(liveins).difference(carried[0], ignore)
        assert not lost, f"the loop assigns {sorted(lost)}, which Triton does not carry"
        return carried

    CodeGenerator._find_carries = checked
