-- A body has ended without its locks. If its worker was taken for dead meanwhile, another delivery of
-- its message has gone on, and a message must have only one outcome.
--   KEYS   the message's marker, the job's record
--   args   token, message
--   reply  whether this delivery's outcome is the one. If so, a copy is dropped from now on
--include records runs

local key = next_key()
local job, marker = as_job(open(next_key())), read_marker(key)
local state, lost = job.state, lost_run(job, message.call)
local started = state.started and state.started.call == message.call and state.started or lost and lost.facts
local is_over = marker and not marker.pending and marker.minder ~= args.token and not message.name_may_repeat
if is_over or started and (started.fails or started.token and started.token ~= args.token) then
  return cjson.encode({counts = false})
end
write_even_if_full()
leave_marker(key, {copied = true, minder = args.token, ends = now + message.memory})
return cjson.encode({counts = true})
