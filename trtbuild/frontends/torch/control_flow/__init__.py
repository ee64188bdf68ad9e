"""Exports a model whose Python branches or loops on tensors, with no edit to its code.

The export is retried with each function that blocks it run by an interpreter (`python/`). On plain
Python values that behaves as Python does. On a traced value it traces both sides of an `if`, or one
trip of a loop, into the same flat graph, and marks where they begin and end (`tracing/`). After
the export, `folding.py` turns the marked regions into Where, If and Loop nodes.

So parameters, closures, in-place ops and trtbuild's translations all work inside a branch as they
do outside it, which is not so with `torch.cond` and `torch.while_loop`.

Start with `conversion.py`.
"""
