"""Fault campaigns: many runs, each with one fault, and what came of each.

`campaign` shares the runs out, `watcher` follows one, `store` keeps it, `outcomes` judges it, and `report` draws all.
"""
