"""Exports a model that has a Python `if`, `for` or `while` on tensors, with no edit to its code.

When a function blocks the export, the export is retried with an interpreter (`python/`) running
that function. On plain Python values the interpreter behaves as Python does. On a traced value it
traces both sides of an `if`, or one trip (iteration) of a loop, into the same flat graph, and marks
where they begin and end (`tracing/`). After the export, `folding.py` turns the marked regions into
Where, If and Loop nodes.

So parameters, closures, in-place ops and trtbuild's translations all work inside a branch as they
do outside it, which is not so with `torch.cond` and `torch.while_loop`.

Start with `conversion.py`.
"""
