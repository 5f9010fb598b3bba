"""The directory that the controller and the nodes share.

    nodes/NODE.json        a node's report            written by its hooks     read by the service
    tickets/JOB.json       a copy of a job's ticket   written by the daemon    read by the service
    stories/JOB.json       a job's event log          written by the daemon    read by the service
    board.json             the daemon's status        written by the daemon    read by the service
    controls.json          the operator's controls    written by root          read by the service
    jobs/UID.JOB/          the wrapper's report, and the daemon's instruction  read by the owner and the daemon
    users/UID/history.json a copy of a user's history written by the daemon    read by that user
    users/UID/forget.json  the entries to delete      written by that user     read by the daemon

Other users read the copies that views.py describes.
SlurmUser owns the spool, and root acts as that account here, so that it works where root is squashed.
"""
