"""The script's test: whether the lines that a requeue repeats are known to be safe. No line of a script is executed.

It parses the script with tree-sitter-bash and follows it. Of each word it keeps the text, as far as that is known,
and whether another run could have a different one. Where a condition is unknown, it follows every branch. A command
that is not on its list, or a value that may differ and reaches the program, pins the job.
"""
