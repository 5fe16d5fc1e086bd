"""The steps of a sweep, in the order in which `sweeps.py` takes them.

`planning` checks the arguments and lists the settings. They run on the tuning examples, all at once or by
`racing` and `search`. `confirming` runs the winner and the baseline on the held-out examples. All generate through
`evaluator`, which keeps its generations in the `store` and has them scored by `scoring`. `rescoring` makes a new
run of an old one's generations, and `judging` makes a metric of a model.
"""
