-- Whether other callers rely on a generation's result.
--   KEYS  epoch, the job, the generation's marker
--   a     gen
--include records jobs

local job = open_job(KEYS[2])
local entry = job.run and job.run.gen == a.gen and job.run or job.state.claims[a.gen] or {}
return cjson.encode({shared = entry.shared or entry.lent or redis.call('EXISTS', KEYS[3]) == 1})
