-- An operator ends a job's min_interval.
--   KEYS   the job's record and line
--   reply  whether there was any left
--include records lines runs

local job = as_job(open_locks(1)[1])
local ended = job.state.recent ~= nil or time_until(job, next_start) ~= nil
write_even_if_full()
job.state.recent, job.state.pace = nil, nil
save_all()
return cjson.encode({ended = ended})
