"""The directory that the controller and the nodes share.

    nodes/NODE.json        a node's report            written by its hooks     read by all
    orders/JOB.json        the daemon's order         written by the daemon    read by all
    jobs/UID.JOB/          the wrapper's report       written by the job       read by its owner and the daemon
    stories/JOB.json       a job's moves so far       written by the daemon    read by all
    board.json             why each job is as it is   written by the daemon    read by all

A service account owns the spool, and root acts as that account here, so that it works where root is squashed.
"""
