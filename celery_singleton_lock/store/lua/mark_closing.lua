-- Marks a run as closing, so that calls no longer join it as a running job. Celery stores a result and sends its
-- callbacks before any hook can release the locks, and a caller who has seen that outcome must get a new run. The
-- pool runs this when a body ends whose outcome someone can see, if its policy merges calls, and the main process
-- when a body is cut off. It frees no lock: finish.lua does that later.
--   KEYS   the job's record
--   args   token: nothing changes unless it holds the active run;
--          min_interval: sent only if the body succeeded. Calls within it join the run all the same
--   reply  cancelled: present if the run was cancelled. The pool then drops the body's outcome, and stores REVOKED
--include records runs

local job = prepare_job(open_record(next_key()))
local run = job.state.run == args.token and active_run(job)
if not run then return '' end

write_even_if_full()
apply_event(job, run, 'close')
if args.min_interval and not run.fields.cancelled then set_recent_run(job, run.fields, args.min_interval) end
save_record(job)
return run.fields.cancelled and cjson.encode({cancelled = true}) or ''
