BEGIN TRANSACTION;
CREATE TABLE daemon (id INTEGER PRIMARY KEY CHECK (id = 1), state TEXT NOT NULL);
INSERT INTO "daemon" VALUES(1,'{"jobs":{},"moves":[{"id":7,"began_s":1000.0,"legs":[{"job_id":"5","run":1,"source":{"node":"n","gpu":0,"profile":"3g.20gb","start":4,"shared":false,"cap":100,"part":""},"target":null,"reason":"why"}],"going_s":null}],"last_move":7,"resting":{},"memory":{},"history":{},"lengths_s":[30.0]}');
CREATE TABLE history (id TEXT PRIMARY KEY, record TEXT NOT NULL);
INSERT INTO "history" VALUES('1000/abc','{"uid":1000,"id":"abc","name":"train","born_s":10.0,"used_s":20.0,"rates":[{"model":"A100-40GB","profile":"3g.20gb","sm_share":0.4286,"batches_per_s":5.0}],"predicted":[],"totals":[700],"restart_s":12.0,"footprints":{"def":{"needs_mib":4000,"failed_mib":0}}}');
CREATE TABLE jobs (id TEXT PRIMARY KEY, record TEXT NOT NULL);
INSERT INTO "jobs" VALUES('5','{"since":900,"knowledge":{"stage":"","batches":40,"total":700,"rates":[{"model":"A100-40GB","profile":"3g.20gb","sm_share":0.4286,"batches_per_s":5.0}],"needs_mib":4000,"failed_mib":0,"save_s":null,"startup_s":null,"follows":false,"samples":[],"predicted":[],"profiled":false},"could_save":true,"run":1,"elapsed_s":0,"earlier_s":0,"why":"","order":{"run":1,"move":7,"verb":"save","reason":"why","wait_s":600.0},"admitted_s":null,"avoid":{},"limited_by":"","refusals":0,"rest_until_s":0.0,"interrupted_run":null,"failed_run":null,"served_s":0.0,"died_sharing":false,"likeness":""}');
COMMIT;
PRAGMA user_version = 2;
