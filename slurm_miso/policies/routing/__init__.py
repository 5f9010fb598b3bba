"""Decides whether a job that asked for one whole GPU may have a slice. docs/routing.md explains the rules.

The daemon, the simulator and `slurm-miso watched` all call this code.

evidence      adds what a node has seen of a job to the evidence of its kind
router        puts the rules about a kind together, and gives the size
proved, of_that_kind, fast_enough, repeatable, kept, useful      one rule each
time_limit    the part of Kept that depends on the size
hindsight     what the rules would have done with the jobs that were watched
"""
