"""What each job is worth on each size: its weight, times its speed there, less what a restart would take."""

import os

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.packing import NEVER, Values
from slurm_miso.speed.estimator import Speeds

P = dict(la=0, lb=0, opt=0, hp=0, sk=0, noev=0, nomig=0, rel=0.0, cheat=0, mig=0.0, mwr=0, true=0, base=0.0, beta=1.0, mr=0.3, W=0.3, tau=2.0, ph=0.4, nph=8, k=3.0, lam=3.0, stall=1.0, alpha=0.3, new=1.0, H=1.0, margin=0.0, c=0.5, age=1.0, pin=3.0, free=0.0, vac=0.0, evict=0.5, wait=1.0, big=0.0, learn=0.0, pp=0.0, u0=1.0)
P.update(sk=1,k=1,alpha=.5,c=0,margin=0,mr=0,evict=0,ph=0,rel=.02,cap=999,new=2,H=.7)
P.update(margin=.15,rel=.01,alpha=.45)
P.update(eval(os.environ.get("TUNE", "{}")))
TRUE = {}
_LIGHTEST = 1e-3
_EARLIER = 1e-9


class Worth:
    """Each array has a row for each job of the snapshot."""

    def __init__(self, snapshot: Snapshot, rules: Rules, speeds: Speeds, chances=()) -> None:
        jobs, horizon_s = snapshot.jobs, rules.horizon_s
        models = list(dict.fromkeys(gpu.model for gpu in snapshot.gpus))
        beliefs = {model: [speeds(job, model) for job in jobs] for model in models}
        self.rows = {job.id: row for row, job in enumerate(jobs)}
        self.speeds = {model: np.array([belief[0] for belief in of_jobs]) for model, of_jobs in beliefs.items()}
        facts = np.array(
            [
                (
                    *(job.submitted_s, job.worked_s, job.restart_cost_s * job.started, job.restarts, job.priority),
                    *(job.resizable, job.movable, job.place is None, len(job.rates)),
                    max(job.total - job.batches, 0) / belief[1] if job.total and belief[1] else np.nan,
                )
                for job, belief in zip(jobs, beliefs[models[0]], strict=True)
            ]
        )
        submitted_s, worked_s, stall_s, restarts, priority, resizable, movable, waits, seen, known_left_s = facts.T

        self.pinned: NDArray[np.bool_] = (resizable == 0) | (restarts >= rules.max_restarts)
        self.free: NDArray[np.bool_] = (waits == 1) | ((movable == 1) & ~self.pinned)
        due_s = submitted_s + worked_s + rules.max_wait_s
        self.overdue: NDArray[np.bool_] = due_s <= snapshot.now_s
        coming_s = due_s[(waits == 1) & ~self.overdue]
        self.next_overdue_s = float(coming_s.min()) if len(coming_s) else None

        guess_s = np.where(self.pinned, P["pin"] * horizon_s, horizon_s * np.where(seen > 0, P["u0"], P["new"])) + P["age"] * worked_s
        self.left_s: Values = np.where(np.isnan(known_left_s), guess_s, known_left_s)
        if P['cheat']:
            self.left_s = np.array([TRUE.get(j.id, l) if not j.rates else l for j, l in zip(jobs, self.left_s)])
        self.weight: Values = np.maximum(np.sqrt(priority / priority.max()), 1e-2) * (1 - _EARLIER * np.arange(len(jobs)))
        self.weight[len(jobs) - len(chances):] *= np.array(chances)
        H = P["H"] * horizon_s * (len(snapshot.gpus) / (1 + np.exp((submitted_s - snapshot.now_s) / 600).sum())) ** P["hp"]
        left = self.left_s[:, None] / H + 1e-6
        stall = stall_s[:, None] / H
        al, c, k = P["alpha"], P["c"], P["k"]

        def cost(x):
            return k * (x + c) ** (1 - al) / (1 - al)

        slope = k * (left + c) ** -al
        self.staying: dict[GpuModel, Values] = {}
        self.entering: dict[GpuModel, Values] = {}
        for model, speed in self.speeds.items():
            fits = speed > 0
            speed = speed ** P['beta']
            shares = np.array([model.share(profile) for profile in model.profiles])

            def value(stall):
                done = speed * (1 - stall)
                spare = np.maximum(done - left, 0) / np.maximum(speed, 1e-6)
                return cost(left) - cost(np.maximum(left - done, 0)) + spare * (1 + P["lam"] * shares)

            if P['sk']:
                def value(stall):
                    span = np.minimum(left / np.maximum(speed, 1e-6), 1)
                    return slope * speed * span / (span + stall)

            sunk = P["evict"] * stall * slope + P['base']
            self.staying[model] = self.weight[:, None] * (value(0) + sunk)
            if not rules.pinned_may_grow:
                fits &= (resizable == 1)[:, None] | (fits.cumsum(axis=1) == 1)
            entering = self.weight[:, None] * (value(stall * P["stall"]) + sunk - (P["margin"] + P["mr"] * restarts[:, None]) * stall)
            entering *= np.where(self.pinned[:, None], 1 - P["pp"] * shares, 1)
            self.entering[model] = np.where(fits, entering, NEVER)
        self.evict = -P['noev'] * self.weight
        self.hope = np.zeros(len(jobs))
        model = models[0]
        names = {p.name: n for n, p in enumerate(model.profiles)}
        ending = []
        for row in np.flatnonzero((known_left_s < H) & (waits == 0)):
            size = names[jobs[row].place.profile]
            ending.append((known_left_s[row] / self.speeds[model][row, size], size, row))
        if P["la"]:
            for row in np.flatnonzero(waits == 1)[np.argsort(-self.entering[model][waits == 1].max(axis=1))][:8]:
                opts = [(self.entering[model][row, size] * (1 - t / H / P["la"]), n) for n, (t, size, _) in enumerate(ending) if t < H * P["la"]]
                if opts and max(opts)[0] > 0:
                    self.hope[row] = max(opts)[0]
                    ending.pop(max(opts)[1])
        if P["lb"]:
            soon = {}
            for t, size, row in ending:
                soon[jobs[row].place.gpu] = min(t, soon.get(jobs[row].place.gpu, (1e9,))[0]), row
            for row, job in enumerate(jobs):
                if job.place and job.place.gpu in soon and soon[job.place.gpu][1] != row:
                    self.entering[model][row] *= 1 - P["lb"] * max(0, 1 - soon[job.place.gpu][0] / H)
        if P["opt"]:
            self.entering[model] *= 1 + P["opt"] * ((seen == 1) * np.minimum(left[:, 0] / 3, 1))[:, None]
