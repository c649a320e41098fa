"""Random models on CpuAcc, compared with the reference. `python -m tests.cpu.sweep --help` runs a campaign.

A seed gives a *trial*: one graph, and a sequence of shapes to run it on. Each of those runs is a *case*.

    trial.py       What a trial is, and its answers: the graph is traced anew for each shape, and evaluated in NumPy
    families.py    The kinds of trial
    growers.py     Graphs that grow by random steps
    thresholds.py  Leading small graphs down the paths that only large models take
    running.py     Trials in this process: plainly or between guard pages, and compiled for other CPUs meanwhile
    shipping.py    Trials as objects under qemu, as libraries and as delegates
"""
