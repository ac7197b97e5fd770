-- A run's body has ended. Celery shows the outcome before any hook can release the locks, and a
-- caller who has seen that outcome must not join the run.
--   KEYS  the job's record
--   args  token; interval: it has succeeded, and min_interval lets calls join it all the same
--include records runs

local job = as_job(open(next_key()))
local run = job.state.run == args.token and seated_run(job)
if not run then return '' end

write_even_if_full()
move(job, run, 'seal')
if args.interval then keep_recent(job, run.facts, args.interval) end
save(job)
return ''
