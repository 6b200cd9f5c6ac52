"""What a snapshot makes of each form of code. Every version of Python compiles them differently."""

import dis

import pytest

from ntkit.extract.chain import snapshot

pytestmark = pytest.mark.skipif(not snapshot._IS_KNOWN_PYTHON, reason="no snapshot is taken")

# Each reads the global `g`, the closure's `c`, and `.k` of something.
SIMPLE = [
    "return g * c + x.k",
    "return x.k(g, key=c)",
    "return x.k(*g, **c)",
    "return [g * i.k for i in c if i is not None]",
    "return {i: g for i in c}, {i.k for i in x}",
    "return sum(g * c * i.k for i in x)",
    "y = 1; y += g; return (lambda z=2: y * z * c.k)()",
    "*a, b = g[1:], c[x:2:3], [*x], {**x}; del a; return not -b.k",
    "for i, j in g:\n   if i in c and 0 < j < 3: continue\n   if j: break\n  return x.k",
    "while g or c: x = x.k",
    "assert g, f'{c!r:>3} {x.k}'",
    "return (g if x else c).k",
    "return super().k(g, c)",
    "; ".join(f"x.a{i}" for i in range(300)) + "; return g.k, c",
]
OPAQUE = [
    "x.k = 1",
    "x.k += 1",
    "del x.k",
    "x[0] = 1",
    "x[1:] = 1",
    "del x[0]",
    "global g; g = 1",
    "global g; del g",
    "nonlocal c; c += 1",
    "nonlocal c; del c",
    "nonlocal c; return [c := i for i in x]",
    "return [0 for x.k in g]",
    "import math",
    "class K: pass",
    "with x: pass",
    "try: x()\n  except: pass",
    "match x:\n   case g(k=1): pass",
    "x.append(1)",
    "return x.__dict__",
    "return lambda: x.pop()",
]


def reads(body):
    scope = {}
    exec(f"def outer(c):\n def inner(x):\n  {body}\n return inner", scope)
    return snapshot._reads_of(scope["outer"](1).__code__)


@pytest.mark.parametrize("body", SIMPLE, ids=range(len(SIMPLE)))
def test_every_read_is_found(body):
    found = reads(body)
    assert "g" in {path[0] for path in found.globals} and "c" in {path[0] for path in found.cells}
    assert "k" in found.attributes


@pytest.mark.parametrize("body", OPAQUE)
def test_code_that_may_write_is_declined(body):
    assert reads(body) is None


def test_a_path_has_each_attribute():
    found = reads("return g.a.b(c.d.e)")
    assert (found.globals, found.cells) == ([["g", "a", "b"]], [["c", "d", "e"]])


def test_no_instruction_that_names_something_passes_as_local():
    named = {name for name, code in dis.opmap.items() if code in dis.hasname}
    assert named and not any(map(snapshot._LOCAL.fullmatch, {*named, "STORE_SUBSCR", "NEW_OP"}))
