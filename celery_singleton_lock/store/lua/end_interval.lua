-- Ends what is left of a job's min_interval, for the command `singleton release`. It deletes both forms of the
-- interval: the finished run that calls would join (`recent`), and the rate state that delays the next start
-- (`pace`). A message that was waiting for that start is woken. A holder is left alone.
--   KEYS   the job's record and line
--   reply  ended: whether any of the interval was left
--include records lines runs

local job = prepare_job(open_next_records(1)[1])
local ended = job.state.recent ~= nil or time_until(job, next_start) ~= nil
write_even_if_full()
job.state.recent, job.state.pace = nil, nil
advance_lines_and_save()
return cjson.encode({ended = ended})
