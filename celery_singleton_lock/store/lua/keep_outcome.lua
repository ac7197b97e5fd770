-- Decides whether Celery may store the outcome of a body that has lost its locks. The pool runs this when such a
-- body ends. If its worker was taken for dead meanwhile, another delivery of the message may have gone on, and a
-- message must have only one outcome. If the answer is no, the pool drops the outcome, and runs release.lua instead
-- of finish.lua. If Redis cannot be reached, the outcome is stored.
--   KEYS   the message's marker, the job's record
--   args   token: of the delivery that asks; message
--   reply  counts: whether this delivery's outcome is the message's. If so, any copy is dropped from now on
--include records runs

local marker_key = next_key()
local job, marker = prepare_job(open_record(next_key())), read_marker(marker_key)
local state, lost = job.state, lost_run(job, message.call)
-- The note of the message's latest start, whether that delivery is still running or counts as lost.
local started = state.started and state.started.call == message.call and state.started or lost and lost.fields
-- `minder` is the token of the delivery that gives the message its outcome. If it is this one, the marker was left by
-- this same request, whose reply was lost, or by drop_copies.lua for this delivery.
local has_ended_elsewhere = marker and not marker.pending and marker.minder ~= args.token
  and not message.name_may_repeat
local has_started_elsewhere = started and started.token and started.token ~= args.token
local is_being_failed = started and started.fails -- Another delivery was told to store JobLost.
if has_ended_elsewhere or has_started_elsewhere or is_being_failed then return cjson.encode({counts = false}) end
write_even_if_full()
leave_marker(marker_key, {copied = true, minder = args.token, ends = now + message.marker_ttl})
return cjson.encode({counts = true})
