-- The caller has published its message. Until now nobody could join it, as the publish might fail.
--   KEYS  epoch, the job
--   a     call, id, gen, due, ttl, memory; rank, route, stored, expires
--shortcut shortcuts/confirm.lua runs first, and must agree with this
--include records jobs

local job = open_job(KEYS[2])
if job.state.claims[a.gen] or a.rank then
  vouch(job, a.gen, a.due)
  save(job)
end
return ''
