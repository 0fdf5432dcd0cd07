"""The experiment pipeline: `RunSpec` → executor → `RunResult` → aggregation → `Results`.

`specs` defines a run, `runs` executes one, and `executors` schedules many, which `checkpoint` makes
resumable. `compare` and `sweep` choose the runs and aggregate their results into tables.
"""
