-- Whether other callers may rely on the result that is stored under one of a run's ids.
--   KEYS   the run's marker, the job's record
--   args   message: its call, gen and id
--   reply  lent
--include records runs

local marker = next_key()
local job = as_job(open(next_key()))
job.marker = marker
local run = find_run(job, message.gen)
local facts = run.facts
local followed = facts.id == message.id and (facts.shared or run.state == 'done')
return cjson.encode({lent = (facts.lent or followed or run.state == 'lost' and facts.merged) and true or false})
