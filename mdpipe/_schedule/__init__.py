"""The order of work, and how to resume it. It counts rows and never reads one.

`scheduler` runs a plan, and `journal` keeps its position. `task`, `stage`, `op_run`, `resume` and `kind`
are the parts that they share. Each other module is one kind of op: how a pass is cut into tasks, what it
writes in the journal, and how it resumes.
"""
