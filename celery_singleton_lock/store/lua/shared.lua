-- Whether other callers may rely on the result of one of a generation's messages.
--   KEYS  epoch, the job, the generation's marker
--   a     gen, id
--include records jobs

local job = open_job(KEYS[2])
local entry = job.run and job.run.gen == a.gen and job.run or job.state.claims[a.gen]
local marker = not entry and redis.call('GET', KEYS[3])
entry = marker and cjson.decode(marker) or entry or {}
return cjson.encode({shared = entry.lent or entry.id == a.id and (entry.shared or marker) and true or false})
