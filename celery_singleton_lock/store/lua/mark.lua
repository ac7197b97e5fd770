-- Notes something about a run that still holds its locks.
--   KEYS  epoch, the job
--   a     token; sealed: its outcome is about to show, so no call may join it; interval: it has
--         succeeded, and min_interval lets calls join all the same; copied: its message may come again
--include records jobs

local job = open_job(KEYS[2])
local run = job.run
if job.state.run == a.token then
  write_even_if_full()
  run.sealed, run.copied = run.sealed or a.sealed, run.copied or a.copied
  if a.interval then
    job.state.recent = {id = run.id, gen = run.gen, stored = run.stored, ends = run.since + a.interval}
  end
  run_changed(job)
  save(job)
end
return ''
