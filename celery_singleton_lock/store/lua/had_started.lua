-- Whether an earlier delivery of a message has started its body, and left no outcome. It changes nothing.
--   KEYS   the job's record
--   args   message
--include records runs

local job = as_job(open(next_key()))
local is_running = job.state.started and job.state.started.call == message.call
return cjson.encode({started = (is_running or lost_run(job, message.call)) and true or false})
