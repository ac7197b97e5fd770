-- Tells whether an earlier delivery of a message has started its body, which is still running or was cut off. A
-- worker's main process asks this before it discards a redelivered message as expired, because `expires` only limits
-- when a job may first start. It changes nothing. The answer is no for a message that has ended.
--   KEYS   the job's record
--   args   message
--   reply  started: the answer
--include records runs

local job = prepare_job(open_record(next_key()))
local is_running = job.state.started and job.state.started.call == message.call
return cjson.encode({started = (is_running or lost_run(job, message.call)) and true or false})
