-- Notes something about a run that still holds its locks.
--   KEYS  epoch, the job
--   a     token; sealed: its outcome is about to show, so no call may join it; interval: it has
--         succeeded, and min_interval lets calls join all the same; copied: its message may come again
--include records jobs

local stored = redis.call('HGET', KEYS[2], a.token)
local run = stored and cjson.decode(stored)
if not (run and run.fence and now < run.ends) then return '' end

write_even_if_full()
run.sealed, run.copied = run.sealed or a.sealed, run.copied or a.copied
redis.call('HSET', KEYS[2], a.token, cjson.encode(run))
if a.interval then
  local job = open_job(KEYS[2])
  job.state.recent = {id = run.id, gen = run.gen, stored = run.stored, ends = run.since + a.interval}
  save(job)
end
return ''
