-- Fixes a call's turn under "wait", by putting a placeholder at the back of its job's line. apply_async runs this
-- before it publishes, unless the call has a countdown. If Redis cannot be reached, the message is published all the
-- same, and gets its turn only when it arrives. The number is also the time of the call (`sent_at`), by which a
-- cancel knows it.
--   KEYS   the job's record and line; the set of revoked ids
--   args   message; app_lease: the app's lease, see put_placeholder
--   reply  ticket: the placeholder's number, which the caller sends in the message's header
--include records lines placeholders cancelled

local job = open_next_records(1)[1]
local ticket = put_placeholder(job, SENT)
-- The caller may have chosen a task id that was cancelled. The cancelled call must not overwrite this one's result.
if message.needs_own_id and not message.is_retry then keep_result_of(next_key(), message.id, ticket) end
save_record(job)
return cjson.encode({ticket = ticket})
