"""The directory that the controller and the nodes share.

    nodes/NODE.json        a node's report            written by its hooks     read by all
    orders/JOB.json        the daemon's instruction         written by the daemon    read by all
    jobs/UID.JOB/          the wrapper's report       written by the job       read by its owner and the daemon
    tickets/JOB.json       a copy of a job's ticket   written by the daemon    read by all
    stories/JOB.json       a job's event log          written by the daemon    read by all
    board.json             the daemon's status        written by the daemon    read by all
    controls.json          the operator's controls    written by root          read by all
    users/UID/history.json a copy of a user's history written by the daemon    read by that user
    users/UID/forget.json  the entries to delete      written by that user     read by the daemon

SlurmUser owns the spool, and root acts as that account here, so that it works where root is squashed.
"""
