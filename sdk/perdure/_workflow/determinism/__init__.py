"""Stalls a workflow whose code reads the clock, draws a random number or has a side effect.

`interception` lists the functions that workflow code must not call, `cpython` redirects them, `stack` works
out who made a call, and `guard` decides what happens to it.

The functions are redirected because the other ways to see a call cost too much or see too little. A profile hook
makes workflow code several times slower, and misses a call that C code makes, as pydantic does to a
`default_factory`. An audit hook can't be removed, does not see the clock, and doubles the time that `copy.deepcopy`
takes in every thread. A scan of the bytecode can't tell which code will run.
"""

from perdure._workflow.determinism.guard import Guard, Unchecked

__all__ = ["Guard", "Unchecked"]
