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
local seat = run.facts
if args.interval then
  job.state.recent = {id = seat.id, gen = seat.gen, stored = seat.stored, ends = seat.since + args.interval}
end
save(job)
return ''
