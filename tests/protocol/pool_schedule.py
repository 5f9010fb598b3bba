"""A schedule in which every GPU is borrowed, and whole-GPU jobs compete for them."""

from slurm_miso.model.actions import LeaseAction
from slurm_miso.model.cluster import State
from slurm_miso.model.pool_listing import LeaseStage
from slurm_miso.policies.borrowing import PoolPlanner
from tests.protocol.pool import PoolSite
from tests.protocol.schedule import FAULTS, Restless, Schedule

POOL_FAULTS = {
    "lease is cancelled": 0.01,
    "lease is preempted": 0.01,
    "lease is cut short": 0.01,
    "mode change fails": 0.2,
    "daemon dies between sbatch and scontrol": 0.3,
}


class PoolSchedule(Schedule):
    faults, site_kind, gpu_table = FAULTS | POOL_FAULTS, PoolSite, "pool"

    def __init__(self, seed, ledger_path, log=None):
        super().__init__(seed, ledger_path, log)
        if isinstance(self._policy, Restless):
            self._policy = PoolPlanner(self._config.rules, self._policy)
        for job in self.jobs:
            job.edit(priority=self.random.choice([10, 20]))
        self.site.best_priority = max(job.record.priority for job in self.jobs)
        self._whole_jobs_to_come = self.random.randint(0, 3)

    def _has_work(self):
        return super()._has_work() or self.site.leases or self.site.whole_jobs

    def _meddle(self):
        super()._meddle()
        site, pick = self.site, self.random
        if self._whole_jobs_to_come and pick.random() < 0.05:
            self._whole_jobs_to_come -= 1
            site.submit_whole_job(pick.randint(1, site.gpus), pick.choice([5, 10, 20, 30]), pick.randint(2, 20))
        site.run_whole_jobs(1)
        if pick.random() < 0.7:
            site.start_next()
        for lease in [it for it in site.leases.values() if it.gpu is not None and pick.random() < 0.7]:
            self._act_for_lease(lease)

    def _act_for_lease(self, lease):
        site = self.site
        if lease.record.stage is LeaseStage.ENDING:
            site.lease_epilog(lease, mode_fails=self._happens("mode change fails"))
        elif not lease.has_had_prolog:
            site.lease_prolog(lease, mode_fails=self._happens("mode change fails"))
        elif self._happens("lease is cancelled"):
            site.end_lease(lease)
        elif self._happens("lease is preempted"):
            site.end_lease(lease, was_preempted=True)
        elif self._happens("lease is cut short"):
            lease.edit(limit_s=int(site.now_s) - lease.record.start_s)
        else:
            site.hold(lease)
        self._publish_node()

    def _act_for(self, job):
        """Slurm starts no job on a node while an epilog runs there."""
        is_completing = any(it.record.stage is LeaseStage.ENDING for it in self.site.leases.values())
        if not (is_completing and job.record.state is State.PENDING):
            super()._act_for(job)

    def _reboot(self):
        super()._reboot()
        self.site.reboot()

    def _call(self, action):
        if isinstance(action, LeaseAction):
            self.site.call(action, dies_before_the_edit=self._happens("daemon dies between sbatch and scontrol"))
        else:
            super()._call(action)
